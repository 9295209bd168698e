// The two comparisons: the decoded cache with its formats, and outputs with float64 attention.
#include <algorithm>
#include <format>

#include "tests/conformance/checked_cache.h"

namespace kvx::conformance {
namespace {

constexpr int kRowsPastTheEnd = 3;

// On the relative L2 error of one query's output, and so of its softmax denominator too.
double boundFor(Type model) { return model == Type::F16 ? 2e-3 : 1e-2; }

// A logit is summed in fp32, 16 channels at a time, by tensor cores that truncate. Its terms, a
// query times a key's codes or offset, may cancel; so each partial sum can lose an ulp of their
// total size, however small the logit is. That matters only where logits are in the thousands.
double logitRounding(const Layer& layer, std::span<const float> query, double largestKey) {
  const auto channels = static_cast<double>(query.size());
  double size = 0;
  for (const float x : query) size += std::abs(x) * largestKey;
  size *= layer.scale != 0 ? layer.scale : 1 / std::sqrt(channels);
  return std::ceil(channels / 16) * 0x1p-23 * size;
}

// Leaves out what rounding a subnormal output must lose.
double relativeError(std::span<const float> got, std::span<const double> want, Type outType) {
  const double smallestNormal = outType == Type::F16 ? 0x1p-14 : 0x1p-126;
  const double halfSpacing = outType == Type::F16 ? 0x1p-25 : 0x1p-134;
  double error = 0, norm = 0;
  for (std::size_t c = 0; c < want.size(); ++c) {
    if (!std::isfinite(got[c])) return INFINITY;
    const double excused = std::abs(want[c]) < smallestNormal ? halfSpacing : 0;
    error += std::pow(std::max(0.0, std::abs(got[c] - want[c]) - excused), 2);
    norm += want[c] * want[c];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

std::string worstChannel(std::span<const float> got, std::span<const double> want) {
  std::size_t worst = 0;
  for (std::size_t c = 0; c < want.size() && std::isfinite(got[worst]); ++c) {
    if (!(std::abs(got[c] - want[c]) <= std::abs(got[worst] - want[worst]))) worst = c;
  }
  return std::format("channel {} is {}, not {:.7}", worst, got[worst], want[worst]);
}

reference::Tokens newest(const reference::Tokens& tokens, int count) {
  const auto rows = [&](const reference::Matrix& matrix) {
    return reference::Matrix{matrix.columns,
                             {matrix.cells.end() - count * matrix.columns, matrix.cells.end()}};
  };
  return {{tokens.positions.end() - count, tokens.positions.end()},
          rows(tokens.keys),
          rows(tokens.values)};
}

}  // namespace

reference::Division divisionOnDevice() {
  return environment.isCuda() ? reference::Division::Exact : reference::Division::Approximate;
}

void CheckedCache::fail(const std::string& what) const {
  const kvx_stats now = stats();
  stop(std::format("{}\nschedule {}\n{}", what, now.schedule, description_));
}

int CheckedCache::rowsToRead(const Sequence& sequence, int layer) const {
  std::uint32_t rows = 0;
  must(kvx_sequence_get_rows(sequence.handle, firstLayer_ + layer, &rows));
  return static_cast<int>(rows) + kRowsPastTheEnd;
}

std::vector<reference::Tokens> CheckedCache::readLayer(const Sequence& sequence, int layer) const {
  const int rows = rowsToRead(sequence, layer);
  const DLDataType f32 = dataTypeOf(Type::F32);
  Tensor keys(f32, {model_.kvHeads, rows, model_.keyDim}, stream_);
  Tensor values(f32, {model_.kvHeads, rows, model_.outDim()}, stream_);
  Tensor positions(kInt32, {model_.kvHeads, rows}, stream_);
  for (Tensor* tensor : {&keys, &values, &positions}) tensor->upload({});
  const kvx_read request{sizeof request, static_cast<std::uint32_t>(firstLayer_ + layer),
                         keys.get(), values.get(), positions.get()};
  must(kvx_sequence_read(sequence.handle, &request, stream_));

  const reference::Matrix allKeys{model_.keyDim, keys.download()};
  const reference::Matrix allValues{model_.outDim(), values.download()};
  const std::vector<float> allPositions = positions.download();
  std::vector<reference::Tokens> heads(model_.kvHeads,
                                       {.keys = {model_.keyDim}, .values = {model_.outDim()}});
  for (int index = 0; index < model_.kvHeads * rows; ++index) {
    reference::Tokens& held = heads[index / rows];
    const auto position = static_cast<long>(allPositions[index]);
    const auto isZero = [](float x) { return x == 0; };
    if (position >= 0 && position < sequence.length && held.count() == index % rows) {
      held.positions.push_back(static_cast<int>(position));
      held.keys.append(allKeys[index]);
      held.values.append(allValues[index]);
    } else if (position != -1 || !std::ranges::all_of(allKeys[index], isZero) ||
               !std::ranges::all_of(allValues[index], isZero)) {
      fail(std::format("read of {} tokens: row {}, with position {}, is neither live nor blank",
                       sequence.length, index % rows, position));
    }
  }
  return heads;
}

Contents CheckedCache::readUnchecked(const Sequence& sequence) const {
  Contents held(layers_.size());
  for (int layer = 0; layer < layerCount(); ++layer) held[layer] = readLayer(sequence, layer);
  return held;
}

const Contents& CheckedCache::read(Sequence& sequence) {
  if (sequence.held) return *sequence.held;
  Contents held = readUnchecked(sequence);
  if (sequence.evictor) {
    if (const std::string wrong = sequence.evictor->check(held); !wrong.empty()) {
      fail(std::format("read after {} tokens, {}", sequence.length, wrong));
    }
    checkScores(sequence);
    return sequence.held.emplace(std::move(held));
  }
  for (int layer = 0; layer < layerCount(); ++layer) {
    for (int head = 0; head < model_.kvHeads; ++head) {
      const std::string mismatch =
          findMismatch(layers_[layer], model_.type, sequence.originals[layer][head],
                       held[layer][head], divisionOnDevice());
      if (mismatch.empty()) continue;
      fail(std::format("read of {} tokens, layer {}, KV head {}: {}", sequence.length,
                       firstLayer_ + layer, head, mismatch));
    }
  }
  return sequence.held.emplace(std::move(held));
}

std::vector<Contents> CheckedCache::readEach(const Batch& batch) {
  std::vector<Contents> contents;
  contents.reserve(batch.size());
  for (const Entry& entry : batch) contents.push_back(read(entry.sequence));
  return contents;
}

void CheckedCache::checkScores(Sequence& sequence) const {
  sequence.scores.clear();
  for (int layer = 0; layer < layerCount(); ++layer) {
    const int rows = rowsToRead(sequence, layer);
    Tensor tensor(dataTypeOf(Type::F32), {model_.kvHeads, rows}, stream_);
    for (const reference::Signal signal : keptSignals_) {
      tensor.upload({});
      const kvx_read request{.struct_size = sizeof request,
                             .layer = static_cast<std::uint32_t>(firstLayer_ + layer),
                             .scores = tensor.get(),
                             .signal = nameOf(signal)};
      must(kvx_sequence_read(sequence.handle, &request, stream_));
      const std::vector<float> scores = tensor.download();
      for (int head = 0; head < model_.kvHeads; ++head) {
        const std::string wrong = sequence.evictor->checkScores(
            layer, head, signal, std::span(scores).subspan(head * rows, rows));
        if (!wrong.empty()) fail(std::format("read after {} tokens, {}", sequence.length, wrong));
      }
      sequence.scores.insert(sequence.scores.end(), scores.begin(), scores.end());
    }
  }
}

void CheckedCache::followPolicy(const Batch& batch, const std::vector<Contents>& before,
                                bool hadHints) {
  for (std::size_t i = 0; i < batch.size(); ++i) {
    Sequence& sequence = batch[i].sequence;
    const int tokens = batch[i].tokens, start = sequence.length - tokens;
    if (tokens == 0) continue;
    const auto query = [&](int layer, int head, int position) {
      return makeUp(sequence, Role::Query, layer, head, position);
    };
    reference::Step step{.tokens = Contents(layers_.size()), .query = query, .sinks = sinks_};
    for (int layer = 0; layer < layerCount(); ++layer) {
      for (const reference::Tokens& stream : sequence.originals[layer]) {
        step.tokens[layer].push_back(newest(stream, tokens));
      }
      step.hints.push_back(makeUpHints(sequence, layer, start, hadHints ? tokens : 0));
    }
    Contents after = readUnchecked(sequence);
    if (const auto wrong = sequence.evictor->follow(step, before[i], after); !wrong.empty()) {
      fail(std::format("step of {} tokens after {}, {}", tokens, start, wrong));
    }
    checkScores(sequence);
    sequence.held = std::move(after);
  }
}

void CheckedCache::readAll() {
  for (Sequence& sequence : sequences_) {
    sequence.held.reset();
    read(sequence);
  }
}

void CheckedCache::checkOutput(const Entry& entry, int layer, std::vector<reference::Tokens> before,
                               const Output& output, std::size_t firstRow, Type outType) {
  const Sequence& sequence = entry.sequence;
  std::vector<float> largestKeys(model_.kvHeads);
  for (int head = 0; head < model_.kvHeads; ++head) {
    before[head].append(newest(sequence.originals[layer][head], entry.tokens));
    for (const float x : before[head].keys.cells) {
      largestKeys[head] = std::max(largestKeys[head], std::abs(x));
    }
  }
  const int start = sequence.length - entry.tokens;
  const double bound = boundFor(model_.type);
  for (int query = 0; query < entry.tokens * model_.qHeads; ++query) {
    const int token = query / model_.qHeads, head = query % model_.qHeads;
    const int kvHead = head / model_.headRatio();
    const std::vector<float> q = makeUp(sequence, Role::Query, layer, head, start + token);
    const auto sink = model_.sinks ? std::optional(sinks_[head]) : std::nullopt;
    const reference::AttentionResult want =
        attend(layers_[layer], {q, start + token, sink}, before[kvHead]);

    const std::size_t index = firstRow * model_.qHeads + query;
    const auto got = std::span(output.out).subspan(index * want.out.size(), want.out.size());
    const auto where = [&] {
      return std::format("step of {} tokens after {}, layer {}, token {}, query head {}",
                         entry.tokens, start, firstLayer_ + layer, token, head);
    };
    const double error = relativeError(got, want.out, outType);
    worstError_ = std::max(worstError_, error);
    if (error > bound) {
      fail(std::format("{}: the relative error is {:.3}, over {}; {}", where(), error, bound,
                       worstChannel(got, want.out)));
    }
    const double lseBound = bound + logitRounding(layers_[layer], q, largestKeys[kvHead]);
    if (!output.lse.empty() && !(std::abs(output.lse[index] - want.logSumExp) <= lseBound)) {
      fail(std::format("{}: the log-sum-exp is {}, not {:.8}", where(), output.lse[index],
                       want.logSumExp));
    }
  }
}

}  // namespace kvx::conformance

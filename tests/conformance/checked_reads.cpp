// The part of a CheckedCache that reads the cache, and holds it and its outputs against the
// reference.
#include <algorithm>
#include <format>

#include "tests/conformance/checked_cache.h"
#include "tests/conformance/output_error.h"

namespace kvx::conformance {
namespace {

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

Contents CheckedCache::readUnchecked(const Sequence& sequence) const {
  Contents held(layers_.size());
  for (int layer = 0; layer < layerCount(); ++layer)
    held[layer] = readerOf(sequence, layer).tokens(sequence.length);
  return held;
}

const Contents& CheckedCache::read(Sequence& sequence) {
  if (sequence.held) return *sequence.held;
  Contents held = readUnchecked(sequence);
  if (sequence.isRewound) return sequence.held.emplace(std::move(held));
  if (sequence.evictor) {
    if (const std::string wrong = sequence.evictor->check(held); !wrong.empty()) {
      fail(std::format("read after {} tokens, {}", sequence.length, wrong));
    }
    checkScores(sequence);
    return sequence.held.emplace(std::move(held));
  }
  for (int layer = 0; layer < layerCount(); ++layer) {
    const Model& model = models_[layer];
    for (int head = 0; head < model.kvHeads; ++head) {
      const std::string mismatch =
          findMismatch(layers_[layer], model.type, sequence.originals[layer][head],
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
    const Model& model = models_[layer];
    for (const reference::Signal signal : keptSignals_) {
      const std::vector<float> scores = readerOf(sequence, layer).scores(signal);
      const std::size_t rows = scores.size() / model.kvHeads;
      for (int head = 0; head < model.kvHeads; ++head) {
        const std::string wrong = sequence.evictor->checkScores(
            layer, head, signal, std::span(scores).subspan(head * rows, rows));
        if (!wrong.empty()) fail(std::format("read after {} tokens, {}", sequence.length, wrong));
      }
      sequence.scores.insert(sequence.scores.end(), scores.begin(), scores.end());
    }
  }
}

void CheckedCache::followPolicy(const Batch& batch, const std::vector<Contents>& before,
                                std::vector<StepTensors>& tensors) {
  for (std::size_t i = 0; i < batch.size(); ++i) {
    Sequence& sequence = batch[i].sequence;
    const int tokens = batch[i].tokens, start = sequence.length - tokens;
    if (tokens == 0 || sequence.isRewound) continue;
    const auto hints = [&](int layer, int head) {
      return makeUpHints(sequence, layer, tensors[layer].hasHintsByHead() ? head : 0, start,
                         tensors[layer].hints ? tokens : 0);
    };
    const auto query = [&](int layer, int head, int position) {
      return makeUp(sequence, Role::Query, layer, head, position);
    };
    reference::Step step{
        .tokens = Contents(layers_.size()), .hints = hints, .query = query, .sinks = sinks_};
    for (int layer = 0; layer < layerCount(); ++layer) {
      for (const reference::Tokens& stream : sequence.originals[layer]) {
        step.tokens[layer].push_back(newest(stream, tokens));
      }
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

LayerReader CheckedCache::readerOf(const Sequence& sequence, int layer) const {
  return {sequence.handle, numberOf(layer), models_[layer], stream_,
          [this](const std::string& what) { fail(what); }};
}

void CheckedCache::checkOutput(const Entry& entry, int layer, std::vector<reference::Tokens> before,
                               std::span<const float> out, std::span<const float> lse,
                               Type outType) {
  const Model& model = models_[layer];
  const Sequence& sequence = entry.sequence;
  std::vector<float> largestKeys(model.kvHeads);
  for (int head = 0; head < model.kvHeads; ++head) {
    before[head].append(newest(sequence.originals[layer][head], entry.tokens));
    for (const float x : before[head].keys.cells) {
      largestKeys[head] = std::max(largestKeys[head], std::abs(x));
    }
  }
  const int start = sequence.length - entry.tokens;
  for (int query = 0; query < entry.tokens * model.qHeads; ++query) {
    const int token = query / model.qHeads, head = query % model.qHeads;
    const int kvHead = head / model.headRatio();
    const std::vector<float> q = makeUp(sequence, Role::Query, layer, head, start + token);
    const auto sink = model.sinks ? std::optional(sinks_[layer][head]) : std::nullopt;
    const reference::AttentionResult want =
        reference::attend(layers_[layer], {q, start + token, sink}, before[kvHead]);

    const auto got = out.subspan(query * want.out.size(), want.out.size());
    const OutputError error =
        compareOutput({got, outType, lse.empty() ? std::nullopt : std::optional(lse[query])}, want,
                      model.type, logitRounding(layers_[layer], q, largestKeys[kvHead]));
    worstError_ = std::max(worstError_, error.relative);
    if (error.problem.empty()) continue;
    fail(std::format("step of {} tokens after {}, layer {}, token {}, query head {}: {}",
                     entry.tokens, start, firstLayer_ + layer, token, head, error.problem));
  }
}

}  // namespace kvx::conformance

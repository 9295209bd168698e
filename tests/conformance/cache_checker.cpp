#include "tests/conformance/cache_checker.h"

#include <algorithm>
#include <format>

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

int maxDropOf(const kvx_cache_options& options) {
  constexpr int kDefault = 16;
  if (options.max_drop == KVX_NO_DROP) return 0;
  return options.max_drop ? static_cast<int>(options.max_drop) : kDefault;
}

// A reopened row has been rounded to the model's type. One that a ring still had is as it was
// given, or as an earlier rewind left it.
bool isKept(Type type, std::span<const float> now, std::span<const float> before,
            std::span<const float> original, std::span<const float> earlier) {
  const auto isRounded = [&](float a, float b) { return a == roundTo(type, b); };
  return std::ranges::equal(now, before) || std::ranges::equal(now, before, isRounded) ||
         std::ranges::equal(now, original) || std::ranges::equal(now, earlier);
}

std::string findChange(Type type, const reference::Tokens& now, const reference::Tokens& before,
                       const reference::Tokens& originals, const reference::Tokens& rewound) {
  int found = 0;
  for (int row = 0; row < before.count() && before.positions[row] < originals.count(); ++row) {
    const int position = before.positions[row];
    const auto at = std::ranges::find(now.positions, position) - now.positions.begin();
    if (at == now.count()) return std::format("position {} is gone", position);
    const auto then = std::ranges::find(rewound.positions, position) - rewound.positions.begin();
    for (const auto side : {&reference::Tokens::keys, &reference::Tokens::values}) {
      const auto earlier =
          then < rewound.count() ? (rewound.*side)[then] : std::span<const float>();
      if (!isKept(type, (now.*side)[at], (before.*side)[row], (originals.*side)[position],
                  earlier)) {
        return std::format("position {} has changed", position);
      }
    }
    ++found;
  }
  // Older tokens may come back into a sliding window.
  const int oldest = before.count() > 0 ? before.positions.front() : originals.count();
  const auto since = now.positions.end() - std::ranges::lower_bound(now.positions, oldest);
  return since == found ? "" : "a token has come back";
}

}  // namespace

reference::Division divisionOnDevice() {
  return environment.isCuda() ? reference::Division::Exact : reference::Division::Approximate;
}

kvx_step StepTensors::describe(int layer) {
  return {.struct_size = sizeof(kvx_step),
          .layer = static_cast<std::uint32_t>(layer),
          .q = q.get(),
          .k = k.get(),
          .v = v.get(),
          .out = out.get(),
          .lse = lse ? lse->get() : nullptr,
          .sinks = sinks ? sinks->get() : nullptr,
          .hints = hints ? hints->get() : nullptr};
}

CacheChecker::CacheChecker(const Spec& spec, kvx_cache_options options, kvx_stream stream)
    : description_(describe(spec)),
      firstLayer_(static_cast<int>(options.first_layer)),
      period_(spec.period),
      layers_(spec.layers.begin() + firstLayer_, spec.layers.end()),
      modelLayers_(static_cast<int>(spec.layers.size())),
      maxDrop_(maxDropOf(options)),
      policy_(spec.policy),
      stream_(stream) {
  if (options.layer_count) layers_.resize(options.layer_count);
  for (int layer = 0; layer < layerCount(); ++layer) {
    Model& model = models_.emplace_back(spec.modelOf(firstLayer_ + layer));
    if (options.kv_heads) {
      model.qHeads = static_cast<int>(options.kv_heads) * model.headRatio();
      model.kvHeads = static_cast<int>(options.kv_heads);
    }
    std::vector<float>& sinks = sinks_.emplace_back();
    for (int head = 0; model.sinks && head < model.qHeads; ++head) {
      sinks.push_back(2 + 2 * Cell{.head = head}.noise());
    }
  }
  const Policy policy = policy_.value_or(Policy{});
  const int exact =
      std::max(spec.layers.front().keys.exactFirst, policy_ ? policy.budget.pinFirst : 0);
  for (Layer& layer : layers_) layer.keys.exactFirst = layer.values.exactFirst = exact;
  for (const reference::Signal signal : policy.reads) {
    if (signal <= reference::Signal::Votes) keptSignals_.push_back(signal);
  }
  if (environment.poisonsPools && !options.allocator) {
    poisoned_ = std::make_unique<CallersMemory>();
    options.allocator = poisoned_->allocator();
  }
  options.struct_size = sizeof options;
  kvx_cache* cache = nullptr;
  must(kvx_cache_create(libraryFor(spec).get(), device(), &options, &cache));
  cache_ = {cache, kvx_cache_release};
}

void CacheChecker::setSinks(float logit) {
  for (std::vector<float>& ofLayer : sinks_) std::ranges::fill(ofLayer, logit);
}

kvx_stats CacheChecker::stats() const {
  kvx_stats stats{.struct_size = sizeof stats};
  must(kvx_cache_get_stats(handle(), numberOf(0), &stats));
  return stats;
}

std::vector<float> CacheChecker::makeUp(const Sequence& sequence, Role role, int layer, int head,
                                        int position) const {
  const Model& model = models_[layer];
  std::vector<float> row(dimOf(model, role));
  for (int channel = 0; channel < std::ssize(row); ++channel) {
    const Cell cell{role, firstLayer_ + layer, position, head, channel, sequence.seed};
    row[channel] = roundTo(model.type, sequence.data(cell));
  }
  return row;
}

// Of a few values only, so that many are tied.
std::vector<float> CacheChecker::makeUpHints(const Sequence& sequence, int layer, int head,
                                             int first, int count) const {
  std::vector<float> hints(count);
  for (int i = 0; i < count; ++i) {
    const Cell cell{Role::Value, firstLayer_ + layer, first + i, -1 - head, 0, sequence.seed};
    hints[i] = std::round(2 * cell.noise()) / 4;
  }
  return hints;
}

std::vector<float> CacheChecker::makeUpHintRows(const Sequence& sequence, int layer, bool byHead,
                                                int first, int count) const {
  std::vector<float> rows;
  for (int position = first; position < first + count; ++position) {
    for (int head = 0; head < (byHead ? models_[layer].kvHeads : 1); ++head) {
      rows.push_back(makeUpHints(sequence, layer, head, position, 1).front());
    }
  }
  return rows;
}

void CacheChecker::fail(const std::string& what) const {
  const kvx_stats now = stats();
  stop(std::format("{}\nschedule {}\n{}", what, now.schedule, description_));
}

Contents CacheChecker::readUnchecked(const Sequence& sequence) const {
  Contents held(layers_.size());
  for (int layer = 0; layer < layerCount(); ++layer)
    held[layer] = readerOf(sequence, layer).tokens(sequence.length);
  return held;
}

const Contents& CacheChecker::read(Sequence& sequence) {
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

std::vector<Contents> CacheChecker::readEach(const Batch& batch) {
  std::vector<Contents> contents;
  contents.reserve(batch.size());
  for (const Entry& entry : batch) contents.push_back(read(entry.sequence));
  return contents;
}

void CacheChecker::checkScores(Sequence& sequence) const {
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

void CacheChecker::followPolicy(const Batch& batch, const std::vector<Contents>& before,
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

void CacheChecker::checkRewind(Sequence& sequence, const Contents& before) {
  const Contents& after = read(sequence);
  const Contents earlier = std::exchange(sequence.rewound, after);
  for (int layer = 0; layer < layerCount(); ++layer) {
    for (int head = 0; head < models_[layer].kvHeads; ++head) {
      reference::Tokens& originals = sequence.originals[layer][head];
      originals.keepOldest(sequence.length);
      const std::string change =
          findChange(model().type, after[layer][head], before[layer][head], originals,
                     (earlier.empty() ? before : earlier)[layer][head]);
      if (change.empty()) continue;
      fail(std::format("rewind to {} tokens, layer {}, KV head {}: {}", sequence.length, layer,
                       head, change));
    }
  }
}

void CacheChecker::readAll() {
  for (Sequence& sequence : sequences_) {
    sequence.held.reset();
    read(sequence);
  }
}

LayerReader CacheChecker::readerOf(const Sequence& sequence, int layer) const {
  return {sequence.handle, numberOf(layer), models_[layer], stream_,
          [this](const std::string& what) { fail(what); }};
}

void CacheChecker::checkOutput(const Entry& entry, int layer, std::vector<reference::Tokens> before,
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

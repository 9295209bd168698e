// The half of a CheckedCache that knows what the cache should hold. It makes up the tokens, reads
// the cache, and holds its contents and outputs against the reference.
#pragma once

#include <list>
#include <optional>

#include "tests/conformance/callers_memory.h"
#include "tests/conformance/data.h"
#include "tests/conformance/environment.h"
#include "tests/conformance/layer_reader.h"
#include "tests/conformance/spec.h"
#include "tests/conformance/tensor.h"
#include "tests/reference/evictor.h"

namespace kvx::conformance {

using reference::Contents;

struct Sequence {
  kvx_sequence* handle = nullptr;
  Data data;
  unsigned seed = 0;  // changes at a fork or a drop, so that stale tokens differ from new ones
  int length = 0;
  int greatestLength = 0;
  Contents originals;
  bool isRewound = false;  // the reference no longer foresees what it holds, but checks attention
  Contents rewound;        // as read after the latest rewind
  std::optional<Contents> held;  // as last read, if nothing has been done since
  // Under a policy:
  std::optional<reference::Evictor> evictor;
  std::vector<float> scores;  // every signal of every stream, as last read
};

reference::Division divisionOnDevice();

struct Entry {
  std::reference_wrapper<Sequence> sequence;
  int tokens;
};
using Batch = std::vector<Entry>;

// One layer's.
struct StepTensors {
  Tensor q, k, v, out;
  std::optional<Tensor> lse, sinks, hints;

  [[nodiscard]] kvx_step describe(int layer);
  [[nodiscard]] bool hasHintsByHead() { return hints && hints->get()->ndim == 2; }
};

class CacheChecker {
 public:
  explicit CacheChecker(const Spec& spec, kvx_cache_options options = {},
                        kvx_stream stream = nullptr);

  // Holds the decoded cache against the formats' definitions.
  const Contents& read(Sequence& sequence);
  // Reads every sequence afresh, which shows whether work on one has touched another.
  void readAll();

  [[nodiscard]] kvx_cache* handle() const { return cache_.get(); }
  [[nodiscard]] kvx_stats stats() const;
  [[nodiscard]] const Model& model() const { return models_.front(); }
  [[nodiscard]] int maxDrop() const { return maxDrop_; }
  // The largest relative error of any query's output so far.
  [[nodiscard]] double worstError() const { return worstError_; }
  void setSinks(float logit);

 protected:
  [[nodiscard]] int layerCount() const { return static_cast<int>(layers_.size()); }
  [[nodiscard]] int numberOf(int layer) const { return (firstLayer_ + layer + 1) * period_ - 1; }
  [[nodiscard]] std::vector<float> makeUp(const Sequence& sequence, Role role, int layer, int head,
                                          int position) const;
  [[nodiscard]] std::vector<float> makeUpHints(const Sequence& sequence, int layer, int head,
                                               int first, int count) const;
  // As a tensor holds them.
  [[nodiscard]] std::vector<float> makeUpHintRows(const Sequence& sequence, int layer, bool byHead,
                                                  int first, int count) const;
  [[nodiscard]] bool appendNeedsQueries() const { return policy_ && policy_->readsAttention(); }
  [[nodiscard]] LayerReader readerOf(const Sequence& sequence, int layer) const;
  [[nodiscard]] Contents readUnchecked(const Sequence& sequence) const;
  [[nodiscard]] std::vector<Contents> readEach(const Batch& batch);
  // Judges what the policy did in the step that the batch has just taken.
  void followPolicy(const Batch& batch, const std::vector<Contents>& before,
                    std::vector<StepTensors>& tensors);
  // After a rewind, the tokens that stay must read as they did `before`, or exactly.
  void checkRewind(Sequence& sequence, const Contents& before);
  void checkScores(Sequence& sequence) const;
  // The entry's tokens have been fed, and its results are the first in `out` and `lse`.
  void checkOutput(const Entry& entry, int layer, std::vector<reference::Tokens> before,
                   std::span<const float> out, std::span<const float> lse, Type outType);
  [[noreturn]] void fail(const std::string& what) const;

  std::string description_;
  std::vector<Model> models_;  // by layer
  int firstLayer_, period_;
  std::vector<Layer> layers_;
  int modelLayers_;
  int maxDrop_;
  std::optional<Policy> policy_;
  std::vector<reference::Signal> keptSignals_;
  std::vector<std::vector<float>> sinks_;  // by layer
  kvx_stream stream_;
  std::unique_ptr<CallersMemory> poisoned_;  // outlives the cache
  std::shared_ptr<kvx_cache> cache_;
  std::list<Sequence> sequences_;
  double worstError_ = 0;
};

}  // namespace kvx::conformance

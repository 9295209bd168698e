// A cache behind the C API, with the reference kept in step beside it. Any difference stops the
// test.
//
//   CheckedCache cache(preset("kivi"));
//   Sequence& a = cache.create();
//   cache.append({{a, 200}});
//   cache.step({{a, 1}});  // reads the cache, checks it, steps, and checks the output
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

enum class Action : std::uint8_t { Step, Append };

// How a caller lays out a step's tensors.
struct Form {
  bool outIsF32 = false;
  bool withLse = true;
  int spareRows = 0;
  Placement placement;    // where rows must be aligned, its gap is multiplied to suit
  bool withHints = true;  // if the policy reads them
  bool hintsByHead = false;
  bool attendsFirst = false;  // as layers that share a cache do, before the last of them steps
};

// One layer's.
struct StepTensors {
  Tensor q, k, v, out;
  std::optional<Tensor> lse, sinks, hints;

  [[nodiscard]] kvx_step describe(int layer);
  [[nodiscard]] bool hasHintsByHead() { return hints && hints->get()->ndim == 2; }
};

// Of all layers: [layer, row, query head, channel] and [layer, row, query head].
struct Output {
  std::vector<float> out, lse;

  bool operator==(const Output&) const = default;
};

class CheckedCache {
 public:
  explicit CheckedCache(const Spec& spec, kvx_cache_options options = {},
                        kvx_stream stream = nullptr);

  // Seeds are dealt in order, so two caches that get the same calls get the same tokens.
  Sequence& create(Data data = ordinary);
  Sequence& fork(Sequence& parent);
  void drop(Sequence& sequence, int tokens);
  [[nodiscard]] kvx_status tryDrop(Sequence& sequence, int tokens);
  void release(Sequence& sequence);
  void setBudget(Sequence& sequence, const Budget& budget);
  void setPromptLength(Sequence& sequence, int tokens);

  // These are in checked_changes.cpp.
  //
  // Checks that the tokens which stay read as they did, or exactly.
  void rewind(Sequence& sequence, int tokens);
  [[nodiscard]] std::vector<std::byte> exportOf(const Sequence& sequence) const;
  // `like` is the sequence that was exported, from this cache or another.
  Sequence& import(std::span<const std::byte> data, const Sequence& like);
  // Exports the sequence, releases it, and imports it again.
  void moveThroughHost(Sequence& sequence);
  // Gives every token new hints, which differ by layer and by head.
  void replaceHints(Sequence& sequence);
  void evict(Sequence& sequence);

  // Each plans, and takes the step in every layer.
  Output step(const Batch& batch, const Form& form = {});
  void append(const Batch& batch, const Form& form = {});
  // Checks nothing, and so is quick; the next read or step finds what it did to the cache.
  // Under a policy the reference cannot follow, so the sequences must not be read again.
  void stepUnchecked(const Batch& batch, int steps = 1);

  // Holds the decoded cache against the formats' definitions.
  const Contents& read(Sequence& sequence);
  // Reads every sequence afresh, which shows whether work on one has touched another.
  void readAll();

  // The parts of a step, for tests that put them together otherwise.
  [[nodiscard]] kvx_status plan(const Batch& batch, int steps = 1, Action action = Action::Step);
  [[nodiscard]] std::vector<StepTensors> tensorsFor(const Batch& batch, const Form& form = {});
  // Makes up the batch's next tokens, uploads them, and gives them to the reference.
  void feed(const Batch& batch, std::vector<StepTensors>& tensors, Action action = Action::Step);
  void launch(std::vector<StepTensors>& tensors, Action action = Action::Step);
  [[nodiscard]] Output download(const Batch& batch, const std::vector<StepTensors>& tensors) const;
  // Reads, feeds, calls `run` to take the step, and checks its output.
  Output check(const Batch& batch, std::vector<StepTensors>& tensors,
               const std::function<void()>& run);

  [[nodiscard]] kvx_cache* handle() const { return cache_.get(); }
  [[nodiscard]] kvx_stats stats() const;
  [[nodiscard]] const Model& model() const { return models_.front(); }
  [[nodiscard]] int maxDrop() const { return maxDrop_; }
  // The largest relative error of any query's output so far.
  [[nodiscard]] double worstError() const { return worstError_; }
  void setSinks(float logit);

 private:
  [[nodiscard]] int layerCount() const { return static_cast<int>(layers_.size()); }
  [[nodiscard]] int numberOf(int layer) const { return (firstLayer_ + layer + 1) * period_ - 1; }
  // Calls kvx_cache_attend in every layer, and leaves the outputs blank again.
  [[nodiscard]] Output attend(const Batch& batch, std::vector<StepTensors>& tensors);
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
  unsigned nextSeed_ = 0;
  double worstError_ = 0;
};

}  // namespace kvx::conformance

// A cache behind the C API, with the reference kept in step beside it. Any difference stops the
// test.
//
//   CheckedCache cache(preset("kivi"));
//   Sequence& a = cache.create();
//   cache.append({{a, 200}});
//   cache.step({{a, 1}});  // reads the cache, checks it, steps, and checks the output
#pragma once

#include "tests/conformance/cache_checker.h"

namespace kvx::conformance {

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

// Of all layers: [layer, row, query head, channel] and [layer, row, query head].
struct Output {
  std::vector<float> out, lse;

  bool operator==(const Output&) const = default;
};

class CheckedCache : public CacheChecker {
 public:
  using CacheChecker::CacheChecker;

  // Seeds are dealt in order, so two caches that get the same calls get the same tokens.
  Sequence& create(Data data = ordinary);
  Sequence& fork(Sequence& parent);
  void drop(Sequence& sequence, int tokens);
  [[nodiscard]] kvx_status tryDrop(Sequence& sequence, int tokens);
  void release(Sequence& sequence);
  void setBudget(Sequence& sequence, const Budget& budget);
  void setPromptLength(Sequence& sequence, int tokens);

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

 private:
  // Calls kvx_cache_attend in every layer, and leaves the outputs blank again.
  [[nodiscard]] Output attend(const Batch& batch, std::vector<StepTensors>& tensors);

  unsigned nextSeed_ = 0;
};

}  // namespace kvx::conformance

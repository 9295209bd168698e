// What a policy adds to attention: a mask for evicted tokens, and a record of what the queries saw.
#pragma once

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

// Whether the step kernel ever records logits for the policy.
bool leavesLogits(const LayerSpec& layer);

// Which of a step's queries the policy observes.
struct Observation {
  explicit Observation(const Step& step);

  Bool inPrompt;
  Bool any;
  I32 firstToken;
  // In a decode step after the prompt, the step kernel records its logits. In any other step, the
  // score kernel computes them again.
  Bool byLogits;
};

// On tensor cores, whose step is bound by its bytes, a logit of a full page is recorded as its
// distance below the running maximum: in steps of 2^-10 octaves, down to 64 octaves. A word holds a
// tile's tokens g and g + 8.
class PackedLogits {
 public:
  explicit PackedLogits(const Step& step) : step_(step) {}
  [[nodiscard]] bool areUsed() const {
    return step_.ledger && step_.ledger->layout.packsLogits && step_.team.target.hasMma();
  }

  // Records the tiles from slot `first`. The calling lane holds rows `g` and `g + 8` of each.
  void record(I32 indexInTile, I32 first, I32 g, llvm::ArrayRef<std::array<F32, 2>> logits,
              F32 maximum) const;
  // Adds the probabilities of four rows from `g` of the tile at slot `first`, and of those 8
  // further.
  void addProbabilities(I32 head, I32 first, I32 g, std::vector<Var<F32>>& sums) const;
  // Gives up logits that have been read, so that the device need not write them back to its
  // memory. They then hold any bits. The whole thread block must call this.
  void discardRead(const Slots& slots) const;

 private:
  [[nodiscard]] Address words(I32 head, I32 first) const;
  [[nodiscard]] Address maxima(I32 head, I32 first) const;

  const Step& step_;
};

// Masks the evicted tokens, and records what the policy observes. The step must have a policy.
class PolicyHook : public AttentionHook {
 public:
  explicit PolicyHook(const Step& step) : step_(step) {}

  [[nodiscard]] bool masks() const override { return true; }
  [[nodiscard]] I32 load(I32 slot) const override;
  [[nodiscard]] Bool sees(I32 indexInTile, I32 loaded) const override;
  void recordLogits(llvm::function_ref<void(Recorder)> body) const override;
  [[nodiscard]] bool takesFragments() const override { return PackedLogits(step_).areUsed(); }
  void recordFragments(I32 indexInTile, I32 first, I32 row,
                       llvm::ArrayRef<std::array<F32, 2>> logits, F32 maximum) const override {
    PackedLogits(step_).record(indexInTile, first, row, logits, maximum);
  }
  void recordLogSumExp(I32 indexInTile, F32 logSumExp) const override;

 private:
  const Step& step_;
};

// Records the log-sum-exp of one of the step's queries, in log2 units.
void recordNormalizer(const Step& step, I32 query, F32 logSumExp);

}  // namespace kvx::ir

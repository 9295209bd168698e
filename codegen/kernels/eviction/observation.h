// What a policy adds to attention: a mask for evicted tokens, and a record of what the queries saw.
#pragma once

#include "codegen/kernels/source/head_stream.h"

namespace kvx::ir {

// Whether the step kernel ever records them.
bool leavesLogits(const LayerSpec& layer);

// Which of a step's queries the policy observes.
struct Observation {
  explicit Observation(const Step& step);

  Bool inPrompt;
  Bool any;
  I32 firstToken;
  // One token after the prompt leaves its logits; otherwise the score kernel computes them again.
  Bool byLogits;
};

// Without a policy it does nothing.
class Observer {
 public:
  explicit Observer(const Step& step);

  // What `sees` needs of a slot, which may lie past the stream's end.
  [[nodiscard]] I32 load(I32 slot) const;
  // Adds to Queries::visibleTo, which goes by slots.
  [[nodiscard]] Bool sees(I32 indexInTile, I32 loaded) const;

  // `body` is given a function that records a logit, and runs if they are wanted.
  using Recorder = llvm::function_ref<void(I32 indexInTile, I32 slot, F32 logit)>;
  void recordLogits(llvm::function_ref<void(Recorder)> body) const;

 private:
  const Step& step_;
};

// On tensor cores, whose step is bound by its bytes, a logit of a full page is recorded as its
// distance below a top logit: in steps of 2^-10 octaves, down to 64 octaves. A word holds a tile's
// tokens g and g + 8.
class PackedLogits {
 public:
  explicit PackedLogits(const Step& step) : step_(step) {}
  [[nodiscard]] bool areUsed() const {
    return step_.ledger && step_.ledger->plan.packsLogits && step_.team.inStep;
  }

  // Of the tiles from slot `first`, by the lanes that hold row `g` of each.
  void record(I32 indexInTile, I32 first, I32 g, const std::vector<std::array<F32, 2>>& logits,
              F32 top) const;
  // Adds the probabilities of four rows from `g` of the tile at slot `first`, and of those 8
  // further.
  void addProbabilities(I32 head, I32 first, I32 g, std::vector<Var<F32>>& sums) const;

 private:
  [[nodiscard]] Address words(I32 head, I32 first) const;
  [[nodiscard]] Address tops(I32 head, I32 first) const;

  const Step& step_;
};

// Of a query of the step, in log2 units.
void recordNormalizer(const Step& step, I32 query, F32 logSumExp);

}  // namespace kvx::ir

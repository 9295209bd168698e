// What a policy adds to attention: a mask for evicted tokens, and a record of what the queries saw.
#pragma once

#include "codegen/kernels/stream.h"

namespace kvx::ir {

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

// Of a query of the step, in log2 units.
void recordNormalizer(const Step& step, I32 query, F32 logSumExp);

}  // namespace kvx::ir

// One item's pass over a head stream, as attention sees it. Attention knows nothing of who owns the
// pages or of eviction: tokens come from a source, and anything else through a hook.
#pragma once

#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// Lets an eviction policy mask tokens and observe attention. This base class does neither. A
// `query` counts within the query tile, and logits are in log2 units.
class AttentionHook {
 public:
  virtual ~AttentionHook() = default;

  // Whether `load` and `sees` need to be called at all.
  [[nodiscard]] virtual bool masks() const { return false; }
  // Loads the word that `sees` needs. The slot may lie past the head stream's end.
  [[nodiscard]] virtual I32 load(I32 /*slot*/) const { return 0; }
  // False hides a token from a query that would otherwise see it.
  [[nodiscard]] virtual Bool sees(I32 /*query*/, I32 /*loaded*/) const { return true; }

  // Runs `body` if logits are wanted, and gives it a function that records one.
  using Recorder = llvm::function_ref<void(I32 query, I32 slot, F32 logit)>;
  virtual void recordLogits(llvm::function_ref<void(Recorder)> /*body*/) const {}
  // Whether the logits of full pages go to `recordFragments` instead.
  [[nodiscard]] virtual bool takesFragments() const { return false; }
  // A lane has the logits of rows `row` and `row + 8` of each tile of 16 slots from `first`.
  virtual void recordFragments(I32 /*query*/, I32 /*first*/, I32 /*row*/,
                               llvm::ArrayRef<std::array<F32, 2>> /*logits*/,
                               F32 /*maximum*/) const {}
  virtual void recordLogSumExp(I32 /*query*/, F32 /*logSumExp*/) const {}
};

struct Pass : Work {
  Pass(const Work& work, const Source& source, const AttentionHook& hook)
      : Work(work), source(source), hook(hook) {}

  const Source& source;
  const AttentionHook& hook;
};

// Each lane loads what the hook needs of one slot in 32.
inline Words loadForHook(const Pass& pass, I32 first, int tokens) {
  Words loaded;
  for (int done = 0; done < tokens && pass.hook.masks(); done += kLanes) {
    loaded.push_back(pass.hook.load(first + pass.team.lane + done));
  }
  return loaded;
}

}  // namespace kvx::ir

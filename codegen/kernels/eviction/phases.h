// The phases of the evict kernel. The whole thread block runs each, and must synchronize
// afterwards. They change the head stream's header in shared memory, at `header`.
#pragma once

#include <limits>

#include "codegen/kernels/crowd.h"
#include "codegen/kernels/store/flush.h"

namespace kvx::ir {

// From an eviction until the head stream is tidied, its header has this value in `settled[0]`.
inline constexpr int kJustEvicted = std::numeric_limits<int>::max();

// The caller's f32 [rows, kv_heads].
struct Hints {
  I64 address;
  std::array<I32, 2> strides;

  [[nodiscard]] F32 at(const Step& step, I32 row) const {
    return loadFloat(rowOf(address, strides, row, step.item.kvHead, 4));
  }
};

// Enters the step's tokens in the ledger, and what its queries saw in the signals.
void recordStep(const Step& step, const Crowd& crowd, Address header, const Hints& hints);

// Marks the tokens that go, in every head stream that chooses together with this one. With
// `atOnce`, it waits neither for a prompt's end nor for the slack to be used up.
void selectTokens(const Step& step, const Crowd& crowd, Address header, Bool atOnce);

// Closes holes, and settles which pages the head stream holds and what the step will flush.
void tidyHead(const Step& step, const Crowd& crowd, Address header, const BlockScratch& scratch);

void dropTokens(const Step& step, const Crowd& crowd, Address header, I32 tokens);

// Each token takes the row of `hints` that its position names.
void setHints(const Step& step, const Hints& hints);

// The rows of the launch's `k` replace the keys of the first tokens, which must be exact.
void setFirstKeys(const Step& step);

inline BudgetRecord budgetOf(const Step& step) {
  return BudgetRecord(
      Address(step.policy.budgets).at(step.arguments.layer, sizeof(kvx_abi_budget)));
}

}  // namespace kvx::ir

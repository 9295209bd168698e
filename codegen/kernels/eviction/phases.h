// The phases of the evict kernel. The whole thread block runs each, and must synchronize
// afterwards. They change the head stream's header in shared memory, at `header`.
#pragma once

#include <limits>

#include "codegen/kernels/crowd.h"
#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

// From an eviction until the head stream is tidied, its header has this value in `settled[0]`.
inline constexpr int kJustEvicted = std::numeric_limits<int>::max();

// Enters the step's tokens in the ledger, and what its queries saw in the signals.
void recordStep(const Step& step, const Crowd& crowd, Address header);

// Marks the tokens that go, in every head stream that chooses together with this one.
void selectTokens(const Step& step, const Crowd& crowd, Address header);

// Closes holes, and settles which pages the head stream holds and what the step will flush.
// `workspace` is this warp's, as for a flush.
void tidyHead(const Step& step, const Crowd& crowd, Address header, Address workspace);

void dropTokens(const Step& step, const Crowd& crowd, Address header, I32 tokens);

inline BudgetRecord budgetOf(const Step& step) {
  return BudgetRecord(
      Address(step.policy.budgets).at(step.arguments.layer, sizeof(kvx_abi_budget)));
}

}  // namespace kvx::ir

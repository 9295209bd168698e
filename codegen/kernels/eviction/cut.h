// Finds the lowest so many of a stream's tokens, with no sorting and no atomics.
#pragma once

#include <limits>

#include "codegen/kernels/eviction/crowd.h"

namespace kvx::ir {

// A token is ordered by a few signed keys, of which the later ones break ties. No two tokens have
// the same, and one whose first is kNoCandidate is never among the lowest.
inline constexpr int kNoCandidate = std::numeric_limits<int>::max();

// Orders as the number does, with NaN lowest.
I32 keyOf(F32 number);

Bool isWithin(const Words& keys, const Words& cut);

// The cut that `wanted` tokens are within, given how many are within any cut.
Words findCut(int keys, I32 wanted, llvm::function_ref<I32(const Words& cut)> countWithin);

}  // namespace kvx::ir

// Finds a given number of a head stream's lowest tokens, with no sorting and no atomics.
#pragma once

#include <limits>

#include "codegen/kernels/crowd.h"

namespace kvx::ir {

// A token is ordered by a few signed sort keys, of which the later ones break ties. No two tokens
// have the same sort keys, and a token whose first is kNoCandidate is never among the lowest.
inline constexpr int kNoCandidate = std::numeric_limits<int>::max();

// A sort key that orders as the number does, with NaN lowest.
I32 keyOf(F32 number);

Bool isWithin(const Words& keys, const Words& cut);

// A cut is the highest sort keys that are taken. Finds one that takes exactly `wanted` tokens.
Words findCut(int keys, I32 wanted, llvm::function_ref<I32(const Words& cut)> countWithin);

}  // namespace kvx::ir

// A format's table of levels in shared memory, a word for each code or for each two codes.
#pragma once

#include "codegen/kernels/work.h"

namespace kvx::ir {

inline bool hasTable(const TensorSpec& spec) {
  return spec.format && spec.format->levels == Levels::Table;
}

inline int tableBytes(const TensorSpec& spec) { return hasTable(spec) ? 4 << spec.bits : 0; }

// An entry is its level over this power of two, which brings the largest near 1.
int tableExponent(const TensorSpec& spec);

// The whole thread block must call this. For tensor cores an entry is two terms of `type`, and
// otherwise it is a float.
void stageLevelTable(const KernelContext& context, Side side, FloatType type, Address to);

// Shared memory serves one word to each lane at a time, and that is what limits a table's speed. If
// 16 bits hold a level exactly, a word can serve both codes of a byte. Each lane then has its own
// copy of the table, in its own bank.
inline constexpr int kPairEntryBytes = 4 * kLanes;
inline constexpr int kPairTableBytes = 256 * kPairEntryBytes;
bool suitsPairTable(const TensorSpec& spec, FloatType dtype, const Target& target);
void stagePairTable(const KernelContext& context, Side side, Address to);

}  // namespace kvx::ir

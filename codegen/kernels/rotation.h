// The Hadamard rotation, on rows of floats in shared memory. Applied in place it is its own
// inverse, and leaves each rotated channel at `unsorted(channel)`.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include "codegen/kernels/team.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

// Rows of floats in shared memory.
struct Rows {
  Address first;
  int stride;  // in floats
  [[nodiscard]] Address at(I32 row, I32 channel) const {
    return first + (row * stride + channel) * 4;
  }
};

// Where a rotated channel lies in its row. Without a rotation, that is the channel itself.
I32 unsorted(const TensorLayout& tensor, I32 channel);

// One warp rotates `count` rows. Its lanes must have synchronized since they wrote the rows, and
// they synchronize again before this returns.
void rotateInPlace(const TensorLayout& tensor, const Team& team, const Rows& rows, I32 count);

// Computes one channel of the original row from the rotated channels, without shared memory.
F32 unrotated(const TensorLayout& tensor, I32 channel, llvm::function_ref<F32(I32)> rotated);

}  // namespace kvx::ir

// Rows of 16-bit numbers, in a caller's tensors or in a residual buffer.
#pragma once

#include "codegen/ir/kernel.h"
#include "codegen/ir/machine.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

// The address of one row of a tensor [rows, heads, channels].
Address rowOf(I64 tensor, const std::array<I32, 2>& strides, I32 row, I32 head, I32 elementBytes);

// Loads `count` (4 or 8) channels as pairs, from a multiple of `count`. Channels past the row's end
// are zero. `inside` promises that there are none, which saves the test. The row is aligned to
// gcd(dim, alignment) numbers.
Words loadChannels(const TensorLayout& tensor, Address row, I32 first, int count, bool inside,
                   int alignment = 8);

// `thread` of `threads` copies its share of the `count` rows before slot `end`.
using RowOfSlot = llvm::function_ref<Address(I32 slot)>;
void copyRows(const TensorLayout& tensor, I32 end, I32 count, I32 thread, I32 threads,
              RowOfSlot source, RowOfSlot destination);

}  // namespace kvx::ir

// The Hadamard rotation, on rows of floats in shared memory or in a warp's registers. Applied in
// place, it leaves each rotated channel at `unsorted(channel)`.
#pragma once

#include <llvm/ADT/ArrayRef.h>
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
void unrotateInPlace(const TensorLayout& tensor, const Team& team, const Rows& rows, I32 count);

// Which channel of its row a lane holds at an index. Each bit of the lane's number must stand for
// one bit of the channel, or for none. The whole warp makes these two calls, which need shuffles.
using ChannelInLane = llvm::function_ref<int(int lane, int index)>;
// `scratch` is shared memory for the lane's row, and is used only if the rotation `interleaves`.
void rotateInLanes(const TensorLayout& tensor, const Team& team, ChannelInLane channelOf,
                   llvm::MutableArrayRef<F32> numbers, Address scratch);
// What this leaves in the place of a channel belongs to `unsorted(channel)`.
void unrotateInLanes(const TensorLayout& tensor, const Team& team, ChannelInLane channelOf,
                     llvm::MutableArrayRef<F32> numbers);

// Whether `unsorted` moves any channel.
inline bool interleaves(const TensorLayout& tensor) {
  return tensor.spec->rotation && tensor.spec->rotation->stride > 1;
}

}  // namespace kvx::ir

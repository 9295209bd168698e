// The gain is the power of two that puts mma's B operand high in its type's range, where the term
// for its rounding error is not subnormal.
//
// If scales are multiplied into that operand, a large scale leaves less room. The gain then follows
// the scales in the pages themselves, as a running maximum follows the logits: it starts high, and
// is lowered when a page needs that.
#pragma once

#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {

// Of the lane's own share, if there are any scales.
std::optional<F32> largestMagnitude(const Target& target, const ScaleWords& scales);

class RunningGain {
 public:
  explicit RunningGain(const TileKind& kind);

  [[nodiscard]] I32 exponent() const { return exponent_; }

  // In this lane.
  [[nodiscard]] Bool needsRoomFor(std::optional<F32> largestScale) const {
    return largestScale ? *largestScale > largestSafe_ : Bool(false);
  }
  // Lowers the gain until the scales are safe. Each time, `rescale` must multiply whatever carries
  // the gain by `factor`.
  void makeRoomFor(std::optional<F32> largestScale, llvm::function_ref<void(float factor)> rescale);

 private:
  FloatType dtype_;
  Var<I32> exponent_;
  Var<F32> largestSafe_;
};

// The highest gain at which the scales are safe. It takes no branch, so other loads can overlap it.
I32 gainFor(const Target& target, const TileKind& kind, const ScaleWords& scales);

}  // namespace kvx::ir

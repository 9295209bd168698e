// One value to its code and back. A format's own regions are inlined here.
#pragma once

#include "codegen/builder/machine.h"
#include "codegen/kernels/page_layout.h"

namespace kvx::ir {

struct Minifloat {
  int mantissaBits, bias;
  float largest;
};
// Of FP8 levels.
std::optional<Minifloat> minifloatOf(const TensorSpec& tensor);
float largestFinite(FloatType type);

struct Range {
  F32 min, max;
  F32 peak;  // the first value of largest magnitude
};

// A group's parameters before they are rounded for storage.
struct GroupParameters {
  F32 scale, offset;
  Bool fitsF16;
};

GroupParameters parametersOf(const TensorSpec& tensor, FloatType dtype, const Range& range);
F32 saturate(FloatType type, F32 number);
I32 encode(const TensorSpec& tensor, FloatType dtype, F32 value, const GroupParameters& group);

// A value of a page in device memory, with any rotation still applied.
F32 decode(const TensorLayout& tensor, FloatType dtype, Address page, I32 token, I32 channel);

}  // namespace kvx::ir

// What codes stand for.
#pragma once

#include "codegen/ir/machine.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

struct Minifloat {
  int mantissaBits, bias;
  float largest;
};
// Absent unless the levels are FP8.
std::optional<Minifloat> minifloatOf(const TensorSpec& tensor);
float largestFinite(FloatType type);
F32 saturate(FloatType type, F32 number);

I32 loadCode(const TensorLayout& tensor, Address page, I32 token, I32 channel);
// A value of a page in device memory, with any rotation still applied.
F32 decode(const TensorLayout& tensor, FloatType dtype, Address page, I32 token, I32 channel);

}  // namespace kvx::ir

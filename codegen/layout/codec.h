// What codes stand for.
#pragma once

#include "codegen/ir/machine.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

struct Minifloat {
  int bits, mantissaBits, bias;
  float largest;
};
// Absent unless the levels are FP8 or FP4.
std::optional<Minifloat> minifloatOf(const TensorSpec& tensor);
// What is subtracted from a code of evenly spaced levels to give its level; 0 for other levels.
float centreOf(const TensorSpec& tensor);
float largestFinite(FloatType type);
F32 saturate(FloatType type, F32 number);

F32 levelOf(const TensorSpec& tensor, FloatType dtype, I32 code);
// NaN counts as 0.
I32 nearestCode(const TensorSpec& tensor, F32 level);

// For the types of one byte. E4M3 rounds to nearest, and E8M0 rounds the magnitude up.
I32 toByte(FloatType type, F32 number);
F32 fromByte(FloatType type, I32 byte);
// What a scale or an offset is once it has been stored.
F32 roundParameter(FloatType type, F32 number);
// `from` is aligned to a word.
I32 loadByte(Address from, I32 byte, Access access = Access::Plain);
F32 loadScale(const TensorLayout& tensor, Address page, I32 token, I32 channel);

I32 loadCode(const TensorLayout& tensor, Address page, I32 token, I32 channel);
// A value of a page in device memory, with any rotation still applied.
F32 decode(const TensorLayout& tensor, FloatType dtype, Address page, I32 token, I32 channel);

}  // namespace kvx::ir

// Typed values of lane IR whose operators emit operations into the kernel being built, so that a
// kernel's source reads like its algorithm. Constants fold as they meet.
#pragma once

#include <mlir/IR/Value.h>

#include <cstdint>
#include <optional>
#include <type_traits>

#include "dsl/resolve/spec.h"

namespace kvx::ir {

struct Scalar {
  Scalar() = default;
  explicit Scalar(mlir::Value value) : value(value) {}
  mlir::Value value;
};

struct Bool : Scalar {
  using Scalar::Scalar;
  template <std::same_as<bool> T>
  Bool(T constant) : Bool(of(constant)) {}
  static Bool of(bool constant);
};

// Comparisons, min and max are signed; /, % and >> are unsigned.
struct I32 : Scalar {
  using Scalar::Scalar;
  I32(int constant);
};

struct I64 : Scalar {
  using Scalar::Scalar;
  explicit I64(std::int64_t constant);
};

struct F32 : Scalar {
  using Scalar::Scalar;
  template <std::same_as<float> T>
  F32(T constant) : F32(of(constant)) {}
  static F32 of(float constant);
};

std::optional<std::int64_t> constantOf(Scalar scalar);

Bool operator&(Bool a, Bool b);
Bool operator|(Bool a, Bool b);
Bool operator!(Bool a);

I32 operator+(I32 a, I32 b);
I32 operator-(I32 a, I32 b);
I32 operator*(I32 a, I32 b);
I32 operator/(I32 a, I32 b);
I32 operator%(I32 a, I32 b);
I32 operator&(I32 a, I32 b);
I32 operator|(I32 a, I32 b);
I32 operator^(I32 a, I32 b);
I32 operator<<(I32 a, I32 b);
I32 operator>>(I32 a, I32 b);
Bool operator==(I32 a, I32 b);
Bool operator!=(I32 a, I32 b);
Bool operator<(I32 a, I32 b);
Bool operator<=(I32 a, I32 b);
Bool operator>(I32 a, I32 b);
Bool operator>=(I32 a, I32 b);
I32 min(I32 a, I32 b);
I32 max(I32 a, I32 b);
inline I32 clamp(I32 x, I32 low, I32 high) { return min(max(x, low), high); }
inline Bool within(I32 x, I32 begin, I32 end) { return (x >= begin) & (x < end); }
inline I32 divideUp(I32 a, I32 b) { return (a + (b - 1)) / b; }

I64 widen(I32 a);
I64 join(I32 low, I32 high);
I32 lowWord(I64 a);
I32 highWord(I64 a);
I64 operator+(I64 a, I64 b);
I64 operator*(I64 a, I64 b);
Bool isNonZero(I64 a);

F32 operator+(F32 a, F32 b);
F32 operator-(F32 a, F32 b);
F32 operator*(F32 a, F32 b);
F32 operator/(F32 a, F32 b);
F32 operator-(F32 a);
Bool operator<(F32 a, F32 b);
Bool operator>(F32 a, F32 b);
Bool isNan(F32 a);
// These two ignore a NaN.
F32 min(F32 a, F32 b);
F32 max(F32 a, F32 b);
F32 abs(F32 a);
F32 fma(F32 a, F32 b, F32 c);
F32 roundEven(F32 a);
F32 sqrt(F32 a);
F32 exp2(F32 a);
F32 log2(F32 a);

I32 bitsOf(F32 a);
F32 fromBits(I32 a);
F32 toFloat(I32 a);
I32 truncate(F32 a);

// floor(log2 |a|), and -127 for zero.
I32 exponentOf(F32 a);
// 2^exponent, clamped to the normal floats.
F32 powerOfTwo(I32 exponent);

// Pairs of 16-bit floats.
I32 pack(FloatType type, F32 low, F32 high);
// For numbers that may be rounded either way.
I32 packLoosely(FloatType type, F32 low, F32 high);
F32 unpack(FloatType type, I32 pair, int index);
F32 roundTo(FloatType type, F32 a);

mlir::Value selectValue(Bool condition, mlir::Value a, mlir::Value b);
inline I32 select(Bool c, I32 a, I32 b) { return I32(selectValue(c, a.value, b.value)); }
inline I64 select(Bool c, I64 a, I64 b) { return I64(selectValue(c, a.value, b.value)); }
inline F32 select(Bool c, F32 a, F32 b) { return F32(selectValue(c, a.value, b.value)); }

}  // namespace kvx::ir

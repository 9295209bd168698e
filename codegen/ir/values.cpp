#include "codegen/ir/values.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/IR/Matchers.h>

#include "codegen/ir/emit.h"

namespace kvx::ir {
namespace {

namespace arith = mlir::arith;
namespace math = mlir::math;
using arith::CmpFPredicate;
using arith::CmpIPredicate;

mlir::Value constant(mlir::TypedAttr attribute) { return emit<arith::ConstantOp>(attribute); }

template <class Op, class T>
T binary(T a, T b) {
  return T(fold<Op>(a.value, b.value));
}

Bool compare(CmpIPredicate predicate, Scalar a, Scalar b) {
  return Bool(fold<arith::CmpIOp>(predicate, a.value, b.value));
}

Bool compare(CmpFPredicate predicate, F32 a, F32 b) {
  return Bool(fold<arith::CmpFOp>(predicate, a.value, b.value));
}

}  // namespace

Bool Bool::of(bool constant) { return Bool(ir::constant(builder().getBoolAttr(constant))); }
I32::I32(int constant) : Scalar(ir::constant(builder().getI32IntegerAttr(constant))) {}
I64::I64(std::int64_t constant) : Scalar(ir::constant(builder().getI64IntegerAttr(constant))) {}
F32 F32::of(float constant) { return F32(ir::constant(builder().getF32FloatAttr(constant))); }

std::optional<std::int64_t> constantOf(Scalar scalar) {
  llvm::APInt number;
  if (!mlir::matchPattern(scalar.value, mlir::m_ConstantInt(&number))) return std::nullopt;
  return number.getSExtValue();
}

Bool operator&(Bool a, Bool b) { return binary<arith::AndIOp>(a, b); }
Bool operator|(Bool a, Bool b) { return binary<arith::OrIOp>(a, b); }
Bool operator!(Bool a) { return binary<arith::XOrIOp>(a, Bool(true)); }

I32 operator+(I32 a, I32 b) { return binary<arith::AddIOp>(a, b); }
I32 operator-(I32 a, I32 b) { return binary<arith::SubIOp>(a, b); }
I32 operator*(I32 a, I32 b) { return binary<arith::MulIOp>(a, b); }
I32 operator/(I32 a, I32 b) { return binary<arith::DivUIOp>(a, b); }
I32 operator%(I32 a, I32 b) { return binary<arith::RemUIOp>(a, b); }
I32 operator&(I32 a, I32 b) { return binary<arith::AndIOp>(a, b); }
I32 operator|(I32 a, I32 b) { return binary<arith::OrIOp>(a, b); }
I32 operator^(I32 a, I32 b) { return binary<arith::XOrIOp>(a, b); }
I32 operator<<(I32 a, I32 b) { return binary<arith::ShLIOp>(a, b); }
I32 operator>>(I32 a, I32 b) { return binary<arith::ShRUIOp>(a, b); }
Bool operator==(I32 a, I32 b) { return compare(CmpIPredicate::eq, a, b); }
Bool operator!=(I32 a, I32 b) { return compare(CmpIPredicate::ne, a, b); }
Bool operator<(I32 a, I32 b) { return compare(CmpIPredicate::slt, a, b); }
Bool operator<=(I32 a, I32 b) { return compare(CmpIPredicate::sle, a, b); }
Bool operator>(I32 a, I32 b) { return compare(CmpIPredicate::sgt, a, b); }
Bool operator>=(I32 a, I32 b) { return compare(CmpIPredicate::sge, a, b); }
I32 min(I32 a, I32 b) { return binary<arith::MinSIOp>(a, b); }
I32 max(I32 a, I32 b) { return binary<arith::MaxSIOp>(a, b); }

I64 widen(I32 a) { return I64(fold<arith::ExtUIOp>(builder().getI64Type(), a.value)); }
I64 join(I32 low, I32 high) {
  return binary<arith::OrIOp>(widen(low), binary<arith::ShLIOp>(widen(high), widen(32)));
}
I32 lowWord(I64 a) { return I32(fold<arith::TruncIOp>(builder().getI32Type(), a.value)); }
I32 highWord(I64 a) { return lowWord(binary<arith::ShRUIOp>(a, widen(32))); }
I64 operator+(I64 a, I64 b) { return binary<arith::AddIOp>(a, b); }
I64 operator*(I64 a, I64 b) { return binary<arith::MulIOp>(a, b); }
Bool isNonZero(I64 a) { return compare(CmpIPredicate::ne, a, widen(0)); }

F32 operator+(F32 a, F32 b) { return binary<arith::AddFOp>(a, b); }
F32 operator-(F32 a, F32 b) { return binary<arith::SubFOp>(a, b); }
F32 operator*(F32 a, F32 b) { return binary<arith::MulFOp>(a, b); }
F32 operator/(F32 a, F32 b) { return binary<arith::DivFOp>(a, b); }
F32 operator-(F32 a) { return F32(fold<arith::NegFOp>(a.value)); }
Bool operator<(F32 a, F32 b) { return compare(CmpFPredicate::OLT, a, b); }
Bool operator>(F32 a, F32 b) { return compare(CmpFPredicate::OGT, a, b); }
Bool isNan(F32 a) { return (bitsOf(a) & 0x7fffffff) > 0x7f800000; }
F32 min(F32 a, F32 b) { return binary<arith::MinNumFOp>(a, b); }
F32 max(F32 a, F32 b) { return binary<arith::MaxNumFOp>(a, b); }
F32 abs(F32 a) { return F32(fold<math::AbsFOp>(a.value)); }
F32 fma(F32 a, F32 b, F32 c) { return F32(fold<math::FmaOp>(a.value, b.value, c.value)); }
F32 roundEven(F32 a) { return F32(fold<math::RoundEvenOp>(a.value)); }
F32 sqrt(F32 a) { return F32(fold<math::SqrtOp>(a.value)); }
F32 exp2(F32 a) { return F32(fold<lane::Exp2Op>(a.value)); }
F32 log2(F32 a) { return F32(fold<lane::Log2Op>(a.value)); }

I32 bitsOf(F32 a) { return I32(fold<arith::BitcastOp>(builder().getI32Type(), a.value)); }
F32 fromBits(I32 a) { return F32(fold<arith::BitcastOp>(builder().getF32Type(), a.value)); }
F32 toFloat(I32 a) { return F32(fold<arith::SIToFPOp>(builder().getF32Type(), a.value)); }
I32 truncate(F32 a) { return I32(fold<arith::FPToSIOp>(builder().getI32Type(), a.value)); }

I32 exponentOf(F32 a) { return ((bitsOf(a) >> 23) & 0xff) - 127; }
F32 powerOfTwo(I32 exponent) { return fromBits((clamp(exponent, -126, 127) + 127) << 23); }

I32 pack(FloatType type, F32 low, F32 high) {
  return I32(fold<lane::PackOp>(halfOf(type), low.value, high.value, false));
}

I32 packLoosely(FloatType type, F32 low, F32 high) {
  return I32(fold<lane::PackOp>(halfOf(type), low.value, high.value, true));
}

F32 unpack(FloatType type, I32 pair, int index) {
  return F32(fold<lane::UnpackOp>(halfOf(type), (pair >> (16 * index)).value));
}

F32 roundTo(FloatType type, F32 a) {
  return type == FloatType::F32 ? a : unpack(type, pack(type, a, 0.0F), 0);
}

mlir::Value selectValue(Bool condition, mlir::Value a, mlir::Value b) {
  return fold<arith::SelectOp>(condition.value, a, b);
}

}  // namespace kvx::ir

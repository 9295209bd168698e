#include <mlir/Dialect/Math/IR/Math.h>

#include "codegen/ir/lane.h"
#include "codegen/targets/spirv/expander.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using namespace mlir::arith;

constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kRebias = (127 - 15) << 23;  // from f16's exponent to f32's
constexpr uint32_t kHalfInfinity = 0x7c00;
constexpr uint32_t kHalfSmallestNormal = 0x400;
constexpr uint32_t kHalfSign = 0x8000;
constexpr uint32_t kHalfNaN = 0x7fff;  // in both 16-bit types, and the one that CUDA makes
constexpr uint32_t kHalfDroppedBits = 13;
constexpr float kHalfSubnormalStep = 0x1p-24F;

class Rounding : Expander {
 public:
  using Expander::Expander;

  Value pack(lane::PackOp op) {
    return make<OrIOp>(narrow(op.getElement(), op.getLow()),
                       with<ShLIOp>(narrow(op.getElement(), op.getHigh()), 16));
  }

  Value unpack(lane::UnpackOp op) {
    if (op.getElement() == lane::Half::BF16) return floatOf(with<ShLIOp>(op.getPair(), 16));
    const Value magnitude = with<AndIOp>(op.getPair(), kHalfSign - 1);
    const Value rebias =
        make<SelectOp>(below(magnitude, kHalfInfinity), word(kRebias), word(2 * kRebias));
    const Value normal = make<AddIOp>(with<ShLIOp>(magnitude, kHalfDroppedBits), rebias);
    const Value subnormal = bitsOf(
        make<MulFOp>(make<SIToFPOp>(builder_.getF32Type(), magnitude), real(kHalfSubnormalStep)));
    return floatOf(
        make<OrIOp>(make<SelectOp>(below(magnitude, kHalfSmallestNormal), subnormal, normal),
                    with<ShLIOp>(with<AndIOp>(op.getPair(), kHalfSign), 16)));
  }

  Value truncate(Value x) {
    return make<math::CopySignOp>(make<math::FloorOp>(make<math::AbsFOp>(x)), x);
  }

  // Adding a half first would round the float just below a half up to one.
  Value roundAwayFromZero(Value x) {
    const Value magnitude = make<math::AbsFOp>(x);
    const Value whole = make<math::FloorOp>(magnitude);
    const Value up = make<CmpFOp>(CmpFPredicate::OGE, make<SubFOp>(magnitude, whole), real(0.5F));
    return make<math::CopySignOp>(make<SelectOp>(up, make<AddFOp>(whole, real(1)), whole), x);
  }

  Value roundToEven(Value x) {
    const Value away = roundAwayFromZero(x);
    const Value isTie =
        make<CmpFOp>(CmpFPredicate::OEQ, make<math::AbsFOp>(make<SubFOp>(away, x)), real(0.5F));
    const Value even = make<MulFOp>(truncate(make<MulFOp>(away, real(0.5F))), real(2));
    return make<SelectOp>(isTie, even, away);
  }

  // A driver's quotient may be 2.5 ulp off, and 16-bit numbers so often tie between two codes that
  // this shows. So it does in a scale that comes from a square root.
  Value divide(Value dividend, Value divisor) {
    return corrected(make<DivFOp>(dividend, divisor), dividend, divisor, divisor);
  }
  Value squareRoot(Value x) {
    const Value guess = make<math::SqrtOp>(x);
    return corrected(guess, x, guess, make<AddFOp>(guess, guess));
  }

 private:
  // A step of Newton's method towards guess * factor = product. Products of halves are exact with
  // no fused multiply-add.
  Value corrected(Value guess, Value product, Value factor, Value slope) {
    const auto guessParts = halvesOfMantissa(guess);
    Value remainder = product;
    for (const Value part : halvesOfMantissa(factor)) {
      for (const Value other : guessParts) {
        remainder = make<SubFOp>(remainder, make<MulFOp>(part, other));
      }
    }
    const Value correction = make<DivFOp>(remainder, slope);
    // Not so after an overflow, or where the products may have been flushed to zero.
    Value isSound = isSmaller(correction, guess);
    for (const Value each : {product, factor, guess}) {
      isSound = make<AndIOp>(isSound, isSmaller(real(0x1p-80F), each));
    }
    return make<SelectOp>(isSound, make<AddFOp>(guess, correction), guess);
  }

  std::array<Value, 2> halvesOfMantissa(Value x) {
    const Value high = floatOf(with<AndIOp>(bitsOf(x), 0xfffff000));
    return {high, make<SubFOp>(x, high)};
  }
  Value isSmaller(Value x, Value y) {
    return make<CmpFOp>(CmpFPredicate::OLT, make<math::AbsFOp>(x), make<math::AbsFOp>(y));
  }
  Value below(Value x, uint32_t limit) { return make<CmpIOp>(CmpIPredicate::ult, x, word(limit)); }

  Value shiftToNearestEven(Value x, uint32_t shift) {
    const Value odd = with<AndIOp>(with<ShRUIOp>(x, shift), 1);
    return with<ShRUIOp>(make<AddIOp>(with<AddIOp>(x, (1U << (shift - 1)) - 1), odd), shift);
  }

  Value narrowMagnitudeToF16(Value magnitude) {
    const Value normal = with<MinUIOp>(
        shiftToNearestEven(with<SubIOp>(magnitude, kRebias), kHalfDroppedBits), kHalfInfinity);
    const Value steps = make<MulFOp>(floatOf(magnitude), real(1 / kHalfSubnormalStep));
    const Value subnormal = make<FPToSIOp>(builder_.getI32Type(), make<math::RoundEvenOp>(steps));
    const uint32_t smallestNormal = kRebias + (kHalfSmallestNormal << kHalfDroppedBits);
    return make<SelectOp>(below(magnitude, smallestNormal), subnormal, normal);
  }

  Value narrow(lane::Half element, Value x) {
    const Value bits = bitsOf(x);
    const Value magnitude = with<AndIOp>(bits, 0x7fffffff);
    const Value rounded = element == lane::Half::BF16 ? shiftToNearestEven(magnitude, 16)
                                                      : narrowMagnitudeToF16(magnitude);
    const Value sign = with<AndIOp>(with<ShRUIOp>(bits, 16), kHalfSign);
    const Value number = make<OrIOp>(rounded, sign);
    const Value isNumber = below(magnitude, kInfinity + 1);
    return make<SelectOp>(isNumber, number, word(kHalfNaN));
  }
};

}  // namespace

void expandRounding(Operation* root, const Target& target) {
  expandEach(root, [](Operation* op) -> Value {
    Rounding rounding(op);
    if (auto pack = dyn_cast<lane::PackOp>(op)) return rounding.pack(pack);
    if (auto unpack = dyn_cast<lane::UnpackOp>(op)) return rounding.unpack(unpack);
    if (op->getNumResults() != 1 || !op->getResult(0).getType().isF32()) return {};
    if (isa<DivFOp>(op)) return rounding.divide(op->getOperand(0), op->getOperand(1));
    if (isa<math::SqrtOp>(op)) return rounding.squareRoot(op->getOperand(0));
    if (isa<math::TruncOp>(op)) return rounding.truncate(op->getOperand(0));
    return isa<math::RoundOp>(op) ? rounding.roundAwayFromZero(op->getOperand(0)) : Value();
  });
  if (target.hasRoundEven) return;
  expandEach(root, [](Operation* op) {
    return isa<math::RoundEvenOp>(op) ? Rounding(op).roundToEven(op->getOperand(0)) : Value();
  });
}

}  // namespace kvx::to_spirv

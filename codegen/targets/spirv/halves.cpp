// Pairs of 16-bit floats, on a device that has fp16 and keeps its subnormals.
#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/Dialect/Vector/IR/VectorOps.h>
#include <mlir/IR/Matchers.h>

#include "codegen/ir/lane.h"
#include "codegen/targets/spirv/expander.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using namespace mlir::arith;

constexpr uint32_t kHighHalf = 0xffff0000;
constexpr uint32_t kSigns = 0x80008000;

class Halves : Expander {
 public:
  using Expander::Expander;

  Value expand(Operation* op) {
    if (auto unpack = dyn_cast<lane::UnpackOp>(op)) {
      return unpack.getElement() == lane::Half::F16 ? widen(unpack.getPair()) : Value();
    }
    if (auto pack = dyn_cast<lane::PackOp>(op)) return narrow(pack);
    if (auto add = dyn_cast<lane::PairAddOp>(op)) {
      return wordOf(make<spirv::FAddOp>(halvesOf(add.getLhs()), halvesOf(add.getRhs())));
    }
    if (auto fma = dyn_cast<lane::PairFmaOp>(op)) {
      const Value lhs = halvesOf(fma.getLhs());
      const Value rhs = halvesOf(fma.getRhs());
      return wordOf(make<spirv::GLFmaOp>(twoHalves(), lhs, rhs, halvesOf(fma.getAddend())));
    }
    if (auto bits = dyn_cast<lane::AndXorOp>(op)) {
      return make<XOrIOp>(make<AndIOp>(bits.getWord(), bits.getMask()), bits.getBits());
    }
    if (auto larger = dyn_cast<lane::PairMaxOp>(op)) return largerMagnitudes(larger);
    if (auto product = dyn_cast<lane::PairProductOp>(op)) {
      return product.getElement() == lane::Half::F16 ? multiplyF16(product) : multiplyBf16(product);
    }
    return {};
  }

 private:
  Type twoHalves() { return VectorType::get(2, builder_.getF16Type()); }
  Value halvesOf(Value pair) { return make<spirv::BitcastOp>(twoHalves(), pair); }
  Value wordOf(Value halves) { return make<spirv::BitcastOp>(builder_.getI32Type(), halves); }

  Value widen(Value pair) {
    auto shift = pair.getDefiningOp<ShRUIOp>();
    const bool high = shift && getConstantIntValue(shift.getRhs()) == 16;
    const Value half = make<spirv::CompositeExtractOp>(halvesOf(high ? shift.getLhs() : pair),
                                                       llvm::ArrayRef<int32_t>{high ? 1 : 0});
    return make<spirv::FConvertOp>(builder_.getF32Type(), half);
  }

  static bool onlyMultiplies(Operation* user) {
    if (isa<vector::FromElementsOp>(user)) {
      return llvm::all_of(user->getUsers(), llvm::IsaPred<lane::MmaOp>);
    }
    return isa<lane::TransposeOp, lane::PairProductOp>(user);
  }

  // A driver may round either way, and may drop a conversion that is undone. Neither matters on the
  // way to a product: queries are exact, and weights are summed as they were rounded.
  Value narrow(lane::PackOp op) {
    const bool isLoose = op.getLoosely() || llvm::all_of(op->getUsers(), onlyMultiplies);
    if (!isLoose) return {};
    if (op.getElement() == lane::Half::BF16) {
      // Adding this much and truncating errs by no more than 2^-8, and a NaN stays one.
      const Value nudge = real(1 + 0x1p-8F);
      const Value low = make<MulFOp>(op.getLow(), nudge);
      return truncated(low, make<MulFOp>(op.getHigh(), nudge));
    }
    const Value both = make<spirv::CompositeConstructOp>(VectorType::get(2, builder_.getF32Type()),
                                                         ValueRange(op->getOperands()));
    return wordOf(make<spirv::FConvertOp>(twoHalves(), both));
  }

  // In either type, magnitudes are in the order of their bits.
  Value largerMagnitudes(lane::PairMaxOp op) {
    if (op.getElement() == lane::Half::F16) {
      const auto magnitudes = [&](Value pair) { return make<spirv::GLFAbsOp>(halvesOf(pair)); };
      const Value lhs = magnitudes(op.getLhs());
      return wordOf(make<spirv::GLFMaxOp>(lhs, magnitudes(op.getRhs())));
    }
    const auto larger = [&](uint32_t half) {
      const Value lhs = with<AndIOp>(op.getLhs(), half & ~kSigns);
      return make<MaxSIOp>(lhs, with<AndIOp>(op.getRhs(), half & ~kSigns));
    };
    const Value low = larger(~kHighHalf);
    return make<OrIOp>(low, larger(kHighHalf));
  }

  // The first factor serves many products, so that is where the choice is made.
  Value multiplyF16(lane::PairProductOp op) {
    const Value lhs = halvesOf(op.getLhs());
    const Value rhs = halvesOf(op.getRhs());
    if (matchPattern(op.getError(), m_Zero())) return wordOf(make<spirv::FMulOp>(lhs, rhs));
    const Value negated = make<SelectOp>(op.getError(), with<XOrIOp>(op.getLhs(), kSigns), word(0));
    return wordOf(
        make<spirv::GLFmaOp>(twoHalves(), lhs, rhs, make<spirv::FMulOp>(halvesOf(negated), rhs)));
  }

  // Vulkan has no arithmetic in bf16. A product has 16 bits, which two truncations part exactly.
  Value multiplyBf16(lane::PairProductOp op) {
    const Value removed = make<SelectOp>(op.getError(), word(kHighHalf), word(0));
    const auto term = [&](Value lhs, Value rhs) {
      const Value product = make<MulFOp>(floatOf(lhs), floatOf(rhs));
      return make<SubFOp>(product, floatOf(make<AndIOp>(bitsOf(product), removed)));
    };
    const Value low = term(with<ShLIOp>(op.getLhs(), 16), with<ShLIOp>(op.getRhs(), 16));
    const Value high =
        term(with<AndIOp>(op.getLhs(), kHighHalf), with<AndIOp>(op.getRhs(), kHighHalf));
    return truncated(low, high);
  }

  // Two floats as a pair of bf16. Drivers make one instruction of this, but not of shifts and
  // masks.
  Value truncated(Value low, Value high) {
    const Value first = halvesOf(bitsOf(low));
    return wordOf(make<spirv::VectorShuffleOp>(twoHalves(), first, halvesOf(bitsOf(high)),
                                               builder_.getI32ArrayAttr({1, 3})));
  }
};

}  // namespace

void expandHalves(Operation* root) {
  expandEach(root, [](Operation* op) { return Halves(op).expand(op); });
}

}  // namespace kvx::to_spirv

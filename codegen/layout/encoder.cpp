#include "codegen/layout/encoder.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/IR/IRMapping.h>

#include <cmath>

#include "codegen/ir/kernel.h"
#include "dsl/dialect/kvx_dialect.h"

namespace kvx::ir {
namespace {

constexpr std::size_t kLargestEntry = 8;
constexpr float kOrdinaryRange = 0x1p40F;

float largestCode(const TensorSpec& tensor) { return static_cast<float>((1 << tensor.bits) - 1); }

I32 toWord(mlir::Value value) {
  if (value.getType().isF32()) return bitsOf(F32(value));
  return value.getType().isInteger(1) ? select(Bool(value), I32(1), I32(0)) : I32(value);
}

mlir::Value fromWord(I32 word, mlir::Type type) {
  if (type.isF32()) return fromBits(word).value;
  return type.isInteger(1) ? (word != 0).value : word.value;
}

// One correction makes the quotient exactly rounded, given that the reciprocal is (Markstein).
F32 divide(F32 dividend, F32 divisor, F32 reciprocal) {
  const F32 guess = dividend * reciprocal;
  const F32 remainder = fma(-divisor, guess, dividend);
  return select(abs(remainder) > 0.0F, fma(remainder, reciprocal, guess), guess);
}

I32 nearestMinifloat(const Minifloat& type, F32 level) {
  const F32 magnitude = min(abs(level), type.largest);
  const I32 exponent = max(exponentOf(magnitude), 1 - type.bias);
  const I32 steps = truncate(roundEven(magnitude * powerOfTwo(type.mantissaBits - exponent)));
  return (((exponent + (type.bias - 1)) << type.mantissaBits) + steps) |
         ((bitsOf(level) >> 24) & 0x80);
}

I32 nearestEntry(const std::vector<float>& table, F32 level) {
  I32 code = 0;
  for (int i = 1; i < std::ssize(table); ++i) {
    // The midpoint is rounded down, so that the comparison in f32 is the exact one.
    const double exact = (static_cast<double>(table[i - 1]) + table[i]) / 2;
    const auto near = static_cast<float>(exact);
    const float middle = near > exact ? std::nextafter(near, table[i - 1]) : near;
    code = select(level > middle, I32(i), code);
  }
  return code;
}

I32 codeOf(const TensorSpec& tensor, F32 result) {
  const Format& format = *tensor.format;
  if (format.levels == Levels::Uniform || format.levels == Levels::Centered) {
    return truncate(min(max(result, 0.0F), largestCode(tensor)));
  }
  const F32 level = select(isNan(result), F32(0.0F), result);
  if (const auto minifloat = minifloatOf(tensor)) return nearestMinifloat(*minifloat, level);
  return nearestEntry(format.table, level);
}

}  // namespace

mlir::Value expandRounding(mlir::Operation& op, mlir::ValueRange operands, FloatType dtype,
                           Bool fitsF16) {
  if (auto round = mlir::dyn_cast<RoundOp>(op)) {
    const FloatType type = round.getTarget().isBF16() ? FloatType::BF16 : FloatType::F16;
    return roundTo(type, F32(operands[0])).value;
  }
  if (!mlir::isa<NarrowOp>(op)) return {};
  const F32 wide(operands[0]);
  return dtype == FloatType::F16 ? select(fitsF16, roundTo(dtype, wide), wide).value : wide.value;
}

Encoder::Encoder(const TensorSpec& tensor) : tensor_(tensor) {
  if (!tensor.format) return;
  mlir::Block& block = tensor.format->encode->front();
  const auto parameters = block.getArguments().drop_front().drop_back();
  llvm::DenseSet<mlir::Value> ofValue{block.getArgument(0)};
  llvm::DenseSet<mlir::Value> ofGroup(parameters.begin(), parameters.end());
  for (mlir::Operation& op : block) {
    const auto reads = [&](const llvm::DenseSet<mlir::Value>& values) {
      return llvm::any_of(op.getOperands(), [&](mlir::Value v) { return values.contains(v); });
    };
    if (!reads(ofValue) && &op != block.getTerminator()) {
      if (reads(ofGroup)) ofGroup.insert_range(op.getResults());
      continue;
    }
    ofValue.insert_range(op.getResults());
    for (const mlir::Value operand : op.getOperands()) {
      if (ofGroup.contains(operand)) kept_.insert(operand);
    }
    if (mlir::isa<mlir::arith::DivFOp>(op) && ofGroup.contains(op.getOperand(1))) {
      divisors_.insert(op.getOperand(1));
    }
  }
  if (1 + kept_.size() + divisors_.size() > kLargestEntry) {
    kept_ = {parameters.begin(), parameters.end()};
    divisors_.clear();
  }
}

int Encoder::entryWords() const {
  return roundUp(static_cast<int>(1 + kept_.size() + divisors_.size()), 4);
}

std::vector<F32> Encoder::arguments(F32 value, F32 scale, F32 offset) const {
  std::vector<F32> all{value};
  if (tensor_.format->scaleType) all.push_back(scale);
  if (tensor_.format->offsetType) all.push_back(offset);
  all.emplace_back(largestCode(tensor_));
  return all;
}

Group Encoder::groupOf(FloatType dtype, const Range& range) const {
  const Format& format = *tensor_.format;
  // From 65520 on, fp16 rounds to infinity.
  const Bool fitsF16 = range.max - range.min < 65520.0F;
  const std::vector<F32> results =
      inlineRegion(*format.parameters, {range.min, range.max, range.peak, largestCode(tensor_)},
                   [&](mlir::Operation& op, mlir::ValueRange operands) {
                     return expandRounding(op, operands, dtype, fitsF16);
                   });
  Group group{.scale = results[0],
              .offset = results.size() > 1 ? results[1] : F32(0.0F),
              .entry = {toWord(fitsF16.value)},
              .ordinary = dtype == FloatType::F16
                              ? fitsF16
                              : max(abs(range.min), abs(range.max)) < kOrdinaryRange};

  const std::vector<F32> actuals = arguments(0.0F, group.scale, group.offset);
  mlir::IRMapping values;
  for (const auto [formal, actual] : llvm::zip_equal(format.encode->getArguments(), actuals)) {
    values.map(formal, actual.value);
  }
  const F32 result =
      inlineRegion(*format.encode, actuals, [&](mlir::Operation& op, mlir::ValueRange operands) {
        values.map(op.getOperands(), operands);
        return expandRounding(op, operands, dtype, fitsF16);
      })[0];
  values.map(format.encode->front().getTerminator()->getOperand(0), result.value);

  for (const mlir::Value value : kept_) group.entry.push_back(toWord(values.lookup(value)));
  for (const mlir::Value value : divisors_) {
    const F32 divisor(values.lookup(value));
    group.entry.push_back(bitsOf(1.0F / divisor));
    group.ordinary =
        group.ordinary & (abs(divisor) > 1 / kOrdinaryRange) & (abs(divisor) < kOrdinaryRange);
  }
  group.entry.resize(entryWords(), I32(0));
  return group;
}

I32 Encoder::encode(FloatType dtype, F32 value, const Words& entry, bool ordinary) const {
  if (!tensor_.format) return pack(dtype, value, 0.0F);
  mlir::Region& region = *tensor_.format->encode;
  const Bool fitsF16 = ordinary || entry.empty() ? Bool(true) : entry[0] != 0;
  mlir::IRMapping known;
  mlir::IRMapping reciprocals;
  std::size_t word = 0;
  for (const mlir::Value kept : kept_) known.map(kept, fromWord(entry[++word], kept.getType()));
  for (const mlir::Value divisor : divisors_)
    reciprocals.map(divisor, fromBits(entry[++word]).value);

  // What reads a parameter that was not kept is dead code.
  std::vector<F32> actuals = arguments(value, 0.0F, 0.0F);
  for (const auto [formal, actual] : llvm::zip_equal(region.getArguments(), actuals)) {
    if (known.contains(formal)) actual = F32(known.lookup(formal));
  }
  const auto expand = [&](mlir::Operation& op, mlir::ValueRange operands) {
    if (known.contains(op.getResult(0))) return known.lookup(op.getResult(0));
    if (ordinary && mlir::isa<mlir::arith::DivFOp>(op) && reciprocals.contains(op.getOperand(1))) {
      const F32 reciprocal(reciprocals.lookup(op.getOperand(1)));
      return divide(F32(operands[0]), F32(operands[1]), reciprocal).value;
    }
    return expandRounding(op, operands, dtype, fitsF16);
  };
  return codeOf(tensor_, inlineRegion(region, actuals, expand)[0]);
}

}  // namespace kvx::ir

#include "codegen/layout/encoder.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/IR/IRMapping.h>

#include "codegen/ir/kernel.h"

namespace kvx::ir {
namespace {

constexpr std::size_t kLargestEntry = 8;
constexpr float kOrdinaryRange = 0x1p40F;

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

}  // namespace

Encoder::Encoder(const TensorSpec& tensor, FloatType dtype)
    : tensor_(tensor), dtype_(dtype), programs_(tensor, dtype) {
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

Group Encoder::groupOf(const GroupFacts& facts, const Grid& grid) const {
  const Format& format = *tensor_.format;
  const Range& range = facts.range;
  const Bool fitsF16 = facts.fitsF16();
  Group group{.entry = {toWord(fitsF16.value)},
              .ordinary = dtype_ == FloatType::F16
                              ? fitsF16
                              : max(abs(range.min), abs(range.max)) < kOrdinaryRange};

  const std::vector<F32> actuals = programs_.encodeArguments(0.0F, grid.encoding);
  mlir::IRMapping values;
  for (const auto [formal, actual] : llvm::zip_equal(format.encode->getArguments(), actuals)) {
    values.map(formal, actual.value);
  }
  const F32 result =
      inlineRegion(*format.encode, actuals, [&](mlir::Operation& op, mlir::ValueRange operands) {
        values.map(op.getOperands(), operands);
        return programs_.expand(op, operands, fitsF16);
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

I32 Encoder::encode(F32 value, const Words& entry, bool ordinary) const {
  if (!tensor_.format) return pack(dtype_, value, 0.0F);
  mlir::Region& region = *tensor_.format->encode;
  const Bool fitsF16 = ordinary || entry.empty() ? Bool(true) : (entry[0] & 1) != 0;
  mlir::IRMapping known;
  mlir::IRMapping reciprocals;
  std::size_t word = 0;
  for (const mlir::Value kept : kept_) known.map(kept, fromWord(entry[++word], kept.getType()));
  for (const mlir::Value divisor : divisors_)
    reciprocals.map(divisor, fromBits(entry[++word]).value);

  // What reads a parameter that was not kept is dead code.
  std::vector<F32> actuals =
      programs_.encodeArguments(value, std::vector<F32>(region.getNumArguments() - 2, 0.0F));
  for (const auto [formal, actual] : llvm::zip_equal(region.getArguments(), actuals)) {
    if (known.contains(formal)) actual = F32(known.lookup(formal));
  }
  const auto expand = [&](mlir::Operation& op, mlir::ValueRange operands) {
    if (known.contains(op.getResult(0))) return known.lookup(op.getResult(0));
    if (ordinary && mlir::isa<mlir::arith::DivFOp>(op) && reciprocals.contains(op.getOperand(1))) {
      const F32 reciprocal(reciprocals.lookup(op.getOperand(1)));
      return divide(F32(operands[0]), F32(operands[1]), reciprocal).value;
    }
    return programs_.expand(op, operands, fitsF16);
  };
  return programs_.codeOf(inlineRegion(region, actuals, expand)[0]);
}

}  // namespace kvx::ir

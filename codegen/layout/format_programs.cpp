#include "codegen/layout/format_programs.h"

#include <mlir/IR/IRMapping.h>

#include "codegen/ir/kernel.h"
#include "dsl/dialect/kvx_dialect.h"

namespace kvx::ir {
namespace {

FloatType floatTypeOf(mlir::Type type) {
  if (mlir::isa<mlir::Float8E4M3FNType>(type)) return FloatType::E4M3;
  if (mlir::isa<mlir::Float8E8M0FNUType>(type)) return FloatType::E8M0;
  return type.isBF16() ? FloatType::BF16 : FloatType::F16;
}

}  // namespace

mlir::Value expandRounding(mlir::Operation& op, mlir::ValueRange operands, FloatType dtype,
                           Bool fitsF16) {
  if (auto round = mlir::dyn_cast<RoundOp>(op)) {
    const FloatType type = floatTypeOf(round.getTarget());
    const F32 number(operands[0]);
    return (bytesOf(type) == 1 ? fromByte(type, toByte(type, number)) : roundTo(type, number))
        .value;
  }
  if (!mlir::isa<NarrowOp>(op)) return {};
  const F32 wide(operands[0]);
  return dtype == FloatType::F16 ? select(fitsF16, roundTo(dtype, wide), wide).value : wide.value;
}

FormatPrograms::FormatPrograms(const TensorSpec& tensor, FloatType dtype)
    : tensor_(tensor), dtype_(dtype) {
  if (!tensor.format) return;
  for (mlir::Region* program : {tensor.format->parameters, tensor.format->refit}) {
    if (program != nullptr) findPasses(*program);
  }
}

void FormatPrograms::findPasses(mlir::Region& program) {
  llvm::DenseSet<mlir::Value> pending;  // that depend on the latest pass
  for (mlir::Operation& op : program.front()) {
    bool waits = false;
    op.walk([&](mlir::Operation* inner) {
      waits |=
          llvm::any_of(inner->getOperands(), [&](mlir::Value v) { return pending.contains(v); });
    });
    if (mlir::isa<SumOp>(op)) {
      if (waits || pending.empty() || passes_.back() == kMostSumsInPass) {
        passes_.push_back(0);
        pending.clear();
      }
      ++passes_.back();
      sums_.push_back(&op);
    } else if (!waits) {
      continue;
    }
    pending.insert_range(op.getResults());
  }
}

mlir::Value FormatPrograms::expand(mlir::Operation& op, mlir::ValueRange operands,
                                   Bool fitsF16) const {
  if (!mlir::isa<NearestOp>(op)) return expandRounding(op, operands, dtype_, fitsF16);
  return levelOf(tensor_, dtype_, nearestCode(tensor_, F32(operands[0]))).value;
}

std::vector<F32> FormatPrograms::run(mlir::Region& program, const GroupFacts& facts,
                                     mlir::IRMapping* scope) const {
  std::vector<F32> arguments{facts.range.min, facts.range.max, facts.range.peak};
  if (&program == tensor_.format->refit) arguments = parameters(facts);
  arguments.push_back(top());
  const auto expandAny = [&](mlir::Operation& op, mlir::ValueRange operands) {
    if (!mlir::isa<SumOp>(op)) return expand(op, operands, facts.fitsF16());
    const auto index = llvm::find(sums_, &op) - sums_.begin();
    return (index < std::ssize(facts.sums) ? facts.sums[index] : F32(0.0F)).value;
  };
  return inlineRegion(program, arguments, expandAny, scope);
}

std::vector<F32> FormatPrograms::parameters(const GroupFacts& facts) const {
  return run(*tensor_.format->parameters, facts);
}

Grid FormatPrograms::gridOf(const GroupFacts& facts) const {
  const std::vector<F32> chosen = parameters(facts);
  return {chosen, tensor_.format->refit != nullptr ? run(*tensor_.format->refit, facts) : chosen};
}

F32 FormatPrograms::levelFor(F32 value, llvm::ArrayRef<F32> parameters, Bool fitsF16) const {
  const auto expandHere = [&](mlir::Operation& op, mlir::ValueRange operands) {
    return expand(op, operands, fitsF16);
  };
  const F32 encoded =
      inlineRegion(*tensor_.format->encode, encodeArguments(value, parameters), expandHere)[0];
  return levelOf(tensor_, dtype_, codeOf(encoded));
}

F32 FormatPrograms::quantized(F32 value, const Grid& grid, Bool fitsF16) const {
  const F32 offset = grid.stored.size() > 1 ? grid.stored[1] : F32(0.0F);
  return fma(levelFor(value, grid.encoding, fitsF16), grid.stored[0], offset);
}

FormatPrograms::Terms FormatPrograms::termsOf(const GroupFacts& facts, int count) const {
  const auto sums = llvm::ArrayRef(sums_).slice(facts.sums.size(), count);
  mlir::Region& program = *sums.front()->getParentRegion();
  mlir::IRMapping scope;
  run(program, facts, &scope);
  const bool seesLevels = &program == tensor_.format->refit;
  return [=, this, chosen = parameters(facts), fitsF16 = facts.fitsF16()](F32 value) {
    const auto expandHere = [&](mlir::Operation& op, mlir::ValueRange operands) {
      return expand(op, operands, fitsF16);
    };
    std::vector<F32> arguments{value};
    if (seesLevels) arguments.push_back(levelFor(value, chosen, fitsF16));
    std::vector<F32> terms;
    for (mlir::Operation* sum : sums) {
      mlir::IRMapping inner = scope;
      terms.push_back(inlineRegion(sum->getRegion(0), arguments, expandHere, &inner)[0]);
    }
    return terms;
  };
}

std::vector<F32> FormatPrograms::encodeArguments(F32 value, llvm::ArrayRef<F32> parameters) const {
  std::vector<F32> all{value};
  llvm::append_range(all, parameters);
  all.push_back(top());
  return all;
}

I32 FormatPrograms::codeOf(F32 encoded) const {
  const Levels levels = tensor_.format->levels;
  if (levels != Levels::Uniform && levels != Levels::Centered) return nearestCode(tensor_, encoded);
  return truncate(min(max(encoded, 0.0F), top()));
}

}  // namespace kvx::ir

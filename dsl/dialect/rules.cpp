#include "dsl/dialect/rules.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>
#include <mlir/Dialect/Arith/IR/Arith.h>

#include "dsl/dialect/clauses.h"
#include "dsl/dialect/kvx_dialect.h"
#include "dsl/dialect/limits.h"

namespace kvx {
namespace {

using llvm::StringRef;
using mlir::failed;
using mlir::failure;
using mlir::LogicalResult;
using mlir::Operation;
using mlir::success;

// Those that both targets can lower without changing a bit, division and square root apart.
constexpr StringRef kProgramOps[] = {
    "arith.constant", "arith.addf",    "arith.subf",     "arith.mulf", "arith.divf",
    "arith.negf",     "arith.minnumf", "arith.maxnumf",  "arith.cmpf", "arith.cmpi",
    "arith.select",   "arith.andi",    "arith.ori",      "arith.xori", "arith.shli",
    "arith.shrui",    "arith.addi",    "arith.subi",     "arith.muli", "arith.bitcast",
    "arith.fptosi",   "arith.sitofp",  "math.absf",      "math.floor", "math.ceil",
    "math.trunc",     "math.round",    "math.roundeven", "math.sqrt",  "math.copysign",
    "math.fma",       "kvx.round",     "kvx.yield"};

const char* ownerOf(Operation* statement) {
  return llvm::isa<PolicyOp>(statement->getParentOp()) ? "a policy" : "a format";
}

// Conditions are made, combined and chosen by; they are not numbers.
bool mayBeCondition(Operation* op, bool isResult) {
  using namespace mlir::arith;
  return llvm::isa<ConstantOp, SelectOp, AndIOp, OrIOp, XOrIOp>(op) ||
         (isResult && llvm::isa<CmpFOp, CmpIOp>(op));
}

LogicalResult verifyTypes(Operation* op, mlir::TypeRange types, bool isResult) {
  for (const mlir::Type type : types) {
    if (type.isF32() || type.isSignlessInteger(32)) continue;
    if (!type.isSignlessInteger(1)) {
      return refuse(op) << ownerOf(op) << " computes in f32, i32 and i1, not " << type
                        << "; kvx.round rounds to 16 bits";
    }
    if (!mayBeCondition(op, isResult)) {
      return refuse(op) << nameOf(op) << " cannot work on i1; arith.select turns one into a number";
    }
  }
  return success();
}

LogicalResult verifyStatement(Operation* op) {
  using namespace mlir::arith;
  llvm::SmallVector<StringRef> allowed(llvm::ArrayRef<StringRef>{kProgramOps});
  if (llvm::isa<PolicyOp>(op->getParentOp())) {
    allowed.append({"kvx.signal", "kvx.normalize"});
  } else {
    allowed.append({"kvx.narrow", "kvx.nearest"});
    if (llvm::isa<ParametersOp, RefitOp>(op->getParentOp())) allowed.push_back("kvx.sum");
  }
  if (llvm::isa<SumOp>(op) && !llvm::is_contained(allowed, nameOf(op))) {
    return refuse(op) << "kvx.sum cannot be used in " << nameOf(op->getParentOp())
                      << ", but only in kvx.parameters and kvx.refit";
  }
  if (!llvm::is_contained(allowed, nameOf(op))) {
    return refuse(op) << nameOf(op) << " cannot be used in " << ownerOf(op) << "; expected "
                      << alternatives(allowed);
  }
  const auto fastMath = op->getAttrOfType<FastMathFlagsAttr>("fastmath");
  const auto overflow = op->getAttrOfType<IntegerOverflowFlagsAttr>("overflowFlags");
  if ((fastMath && fastMath.getValue() != FastMathFlags::none) ||
      (overflow && overflow.getValue() != IntegerOverflowFlags::none)) {
    return refuse(op) << ownerOf(op)
                      << " is computed as written, so it takes no fastmath or overflow flags";
  }
  return failure(failed(verifyTypes(op, op->getOperandTypes(), false)) ||
                 failed(verifyTypes(op, op->getResultTypes(), true)));
}

}  // namespace

LogicalResult verifyName(Operation* op, StringRef name) {
  const auto allowed = [](char c) { return llvm::isAlnum(c) || c == '_' || c == '-'; };
  if (!name.empty() && name.size() <= kMaxNameLength && llvm::isAlpha(name.front()) &&
      llvm::all_of(name, allowed)) {
    return success();
  }
  return refuse(op) << "a name starts with a letter, and has at most " << kMaxNameLength
                    << " letters, digits, '_' and '-'";
}

LogicalResult verifyMembers(Operation* section, llvm::ArrayRef<StringRef> allowed) {
  llvm::StringSet<> seen;
  for (Operation& member : section->getRegion(0).front()) {
    if (!llvm::is_contained(allowed, nameOf(&member))) {
      return refuse(&member) << "expected " << alternatives(allowed) << " in " << nameOf(section)
                             << ", not " << nameOf(&member);
    }
    if (!seen.insert(nameOf(&member)).second && !llvm::isa<LayersOp>(member)) {
      return refuse(&member) << nameOf(&member) << " is given twice in this " << nameOf(section);
    }
  }
  return success();
}

LogicalResult verifyProgram(Operation* program, llvm::ArrayRef<StringRef> arguments,
                            llvm::ArrayRef<StringRef> results) {
  mlir::Block& body = program->getRegion(0).front();
  if (body.getNumArguments() != arguments.size() ||
      !llvm::all_of(body.getArgumentTypes(), [](mlir::Type type) { return type.isF32(); })) {
    return refuse(program) << "this " << nameOf(program) << " takes ("
                           << llvm::join(arguments, ", ") << ")";
  }
  std::size_t ops = 0;
  body.walk([&](Operation*) { ++ops; });
  if (llvm::range_size(body.getOps<SumOp>()) > kMaxSums) {
    return refuse(program) << nameOf(program) << " may have at most " << kMaxSums << " sums";
  }
  if (ops > kMaxProgramOps) {
    return refuse(program) << nameOf(program) << " may have at most " << kMaxProgramOps << " ops";
  }
  for (Operation& op : body) {
    if (failed(verifyStatement(&op))) return failure();
  }
  auto yield = body.empty() ? YieldOp() : llvm::dyn_cast<YieldOp>(body.back());
  if (yield && yield->getNumOperands() == results.size()) return success();
  return refuse(yield ? yield : program)
         << "this " << nameOf(program) << " must end in kvx.yield " << llvm::join(results, ", ");
}

}  // namespace kvx

// The rules that an op can be held to by itself. Those that need the model, the flags or a shipped
// format are checked when the spec is resolved.
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>
#include <mlir/Dialect/Arith/IR/Arith.h>

#include <algorithm>
#include <bit>
#include <cmath>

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

constexpr float kLargestLevel = 65504;  // levels are multiplied as f16

// Without the dump of the op that Operation::emitError attaches.
mlir::InFlightDiagnostic refuse(Operation* op) { return mlir::emitError(op->getLoc()); }

StringRef nameOf(Operation* op) { return op->getName().getStringRef(); }

const char* ownerOf(Operation* statement) {
  return llvm::isa<PolicyOp>(statement->getParentOp()) ? "a policy" : "a format";
}

// Names reach file names and generated source.
LogicalResult verifyName(Operation* op, StringRef name) {
  const auto allowed = [](char c) { return llvm::isAlnum(c) || c == '_' || c == '-'; };
  if (!name.empty() && name.size() <= kMaxNameLength && llvm::isAlpha(name.front()) &&
      llvm::all_of(name, allowed)) {
    return success();
  }
  return refuse(op) << "a name starts with a letter, and has at most " << kMaxNameLength
                    << " letters, digits, '_' and '-'";
}

// Each of `allowed` may occur once, and kvx.layers any number of times.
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
    allowed.push_back("kvx.narrow");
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

LogicalResult verifyProgram(Operation* program, llvm::ArrayRef<StringRef> arguments,
                            llvm::ArrayRef<StringRef> results) {
  mlir::Block& body = program->getRegion(0).front();
  if (body.getNumArguments() != arguments.size() ||
      !llvm::all_of(body.getArgumentTypes(), [](mlir::Type type) { return type.isF32(); })) {
    return refuse(program) << "this " << nameOf(program) << " takes ("
                           << llvm::join(arguments, ", ") << ")";
  }
  if (body.getOperations().size() > kMaxProgramOps) {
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

llvm::SmallVector<StringRef> resultNames(ParametersOp parameters) {
  if (!parameters) return {};
  if (!parameters.getOffsetTypeAttr()) return {"%scale"};
  return {"%scale", "%offset"};
}

LogicalResult verifyTable(Operation* op, llvm::ArrayRef<float> table) {
  if (failed(checkBounds(op->getLoc(), kTableSize, static_cast<int>(table.size())))) {
    return failure();
  }
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (!(std::abs(table[i]) <= kLargestLevel)) {
      return refuse(op) << "level " << i << " must be at most " << static_cast<int>(kLargestLevel)
                        << " in magnitude";
    }
    if (i > 0 && table[i] <= table[i - 1]) {
      return refuse(op) << "a table must ascend, but level " << i << " is not above level "
                        << i - 1;
    }
  }
  return success();
}

LogicalResult verifyGroup(Operation* op, llvm::ArrayRef<int> group) {
  if (group.size() == 2 && group[0] == 1 && group[1] != 1) {
    return group[1] == kWholeHead ? success() : checkBounds(op->getLoc(), kGroupChannels, group[1]);
  }
  if (group.size() == 2 && group[0] != 1 && (group[1] == 1 || group[1] == kWholeHead)) {
    return checkBounds(op->getLoc(), kGroupTokens, group[0]);
  }
  return refuse(op) << "a group is 1xG, Gx1, 1xD or GxD, with G a multiple of "
                    << kGroupTokens.multipleOf << " and the letter D for the head dim";
}

LogicalResult verifyRotation(Operation* op, llvm::ArrayRef<int> rotation) {
  if (rotation.empty()) return success();
  if (rotation.size() == 2 && rotation[0] >= 2 &&
      std::has_single_bit(static_cast<unsigned>(rotation[0])) && rotation[1] >= 1 &&
      rotation[1] <= kHeadDim.most / rotation[0]) {
    return success();
  }
  return refuse(op) << "a rotation's size is a power of two from 2, its stride is at least 1, and "
                    << "their product is at most " << kHeadDim.most;
}

template <class LayoutOp>
LogicalResult verifyLayout(LayoutOp op) {
  const bool hasClauses = op.getBits() || op.getGroup() || op.getResidual() || op.getRotation();
  if (op.getNone() && (op.getFormat() || hasClauses)) {
    return refuse(op) << "'none' keeps the model's 16 bits, so it takes no format or other clause";
  }
  if (!op.getNone() && !op.getFormat() && (!hasClauses || llvm::isa<CacheOp>(op->getParentOp()))) {
    return refuse(op) << nameOf(op) << " needs a @format, or 'none' for the model's 16 bits";
  }
  if (op.getResidualTokens().has_value() !=
      (op.getResidual().value_or(ResidualKind::None) != ResidualKind::None)) {
    return refuse(op) << "a residual is block<TOKENS>, sliding<TOKENS> or none";
  }
  return failure((op.getFormat() && failed(verifyName(op, *op.getFormat()))) ||
                 failed(checkBounds(op.getLoc(), kBits, op.getBits())) ||
                 failed(checkBounds(op.getLoc(), kResidualTokens, op.getResidualTokens())) ||
                 (op.getGroup() && failed(verifyGroup(op, *op.getGroup()))) ||
                 (op.getRotation() && failed(verifyRotation(op, *op.getRotation()))));
}

template <class Op>
LogicalResult verifyAttention(Op op) {
  return failure(failed(checkBounds(op.getLoc(), kWindow, op.getSlidingWindow())) ||
                 failed(checkSoftcap(op.getLoc(), asFloat(op.getSoftcap()))) ||
                 failed(checkScale(op.getLoc(), asFloat(op.getScale()))));
}

LogicalResult verifyAmount(Operation* op, mlir::Attribute amount) {
  if (const auto ratio = llvm::dyn_cast_or_null<mlir::FloatAttr>(amount)) {
    return checkRatio(op->getLoc(), ratio.getValueAsDouble(),
                      "; a count is written as '64 tokens'");
  }
  const auto tokens = llvm::dyn_cast_or_null<mlir::IntegerAttr>(amount);
  return tokens ? checkBounds(op->getLoc(), kBudgetTokens, tokens.getSInt()) : success();
}

template <class Op>
LogicalResult verifySettings(Op op) {
  const mlir::Location origin = op.getLoc();
  if (llvm::isa_and_present<mlir::UnitAttr>(op.getHeavyAttr())) {
    return refuse(op) << "'heavy' is a ratio or a count of tokens; only 'recent' can be the window";
  }
  if (op.getPoolSize().has_value() !=
      (op.getPool().value_or(PoolingKind::None) != PoolingKind::None)) {
    return refuse(op) << "pooling is average<SIZE>, maximum<SIZE> or none";
  }
  if (const float decay = asFloat(op.getDecay()).value_or(1); !(decay > 0 && decay <= 1)) {
    return refuse(op) << "the decay must be above 0 and at most 1";
  }
  return failure(
      failed(verifyAmount(op, op.getHeavyAttr())) || failed(verifyAmount(op, op.getRecentAttr())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getPinFirst())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getSlack())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getMinLength())) ||
      failed(checkBounds(origin, kPyramid, op.getPyramid())) ||
      (op.getSureAttr() && failed(checkRatio(origin, op.getSureAttr().getValueAsDouble()))) ||
      failed(checkBounds(origin, kObservedWindow, op.getWindow())) ||
      failed(checkBounds(origin, kObservedEvery, op.getEvery())) ||
      failed(checkPoolSize(origin, op.getPoolSize())));
}

}  // namespace

LogicalResult VersionOp::verify() {
  if ((*this)->getPrevNode()) return refuse(*this) << "kvx.version must come first in the file";
  return checkVersion(getLoc(), getNumber());
}

LogicalResult FormatOp::verify() {
  if (failed(verifyName(*this, getSymName())) ||
      failed(verifyMembers(*this, {"kvx.parameters", "kvx.encode"}))) {
    return failure();
  }
  if (!getEncode()) return refuse(*this) << "a format needs a kvx.encode";
  if (getTable().has_value() != (getLevels() == LevelKind::Table)) {
    return refuse(*this) << "a table goes with 'levels table', and with no other levels";
  }
  if ((getTable() && failed(verifyTable(*this, *getTable()))) ||
      failed(checkBounds(getLoc(), kBits, getLeastBits())) ||
      failed(checkBounds(getLoc(), kBits, getMostBits()))) {
    return failure();
  }
  const auto [least, most] = getWidths();
  if (least <= most) return success();
  return refuse(*this) << "this format needs at least " << least << " bits, but allows at most "
                       << most;
}

LogicalResult ParametersOp::verify() {
  return verifyProgram(*this, {"%min", "%max", "%peak", "%top"}, resultNames(*this));
}

LogicalResult EncodeOp::verify() {
  auto format = llvm::cast<FormatOp>((*this)->getParentOp());
  llvm::SmallVector<StringRef> arguments{"%x"};
  arguments.append(resultNames(format.getParameters()));
  arguments.push_back("%top");
  const bool yieldsCode =
      format.getLevels() == LevelKind::Uniform || format.getLevels() == LevelKind::Centered;
  return verifyProgram(*this, arguments, StringRef(yieldsCode ? "%code" : "%level"));
}

LogicalResult RoundOp::verify() {
  if (getTarget().isF16() || getTarget().isBF16()) return success();
  return refuse(*this) << "kvx.round rounds to f16 or bf16, not " << getTarget();
}

LogicalResult PolicyOp::verify() {
  if (getName() == kNoPolicy) return refuse(*this) << "a policy cannot be called " << kNoPolicy;
  if (llvm::range_size(getBody().getOps<NormalizeOp>()) > kMaxNormalizations) {
    return refuse(*this) << "a policy may normalize at most " << kMaxNormalizations << " times";
  }
  return failure(failed(verifyName(*this, getName())) || failed(verifySettings(*this)) ||
                 failed(verifyProgram(*this, {}, StringRef("%priority"))));
}

LogicalResult EvictOp::verify() {
  return failure(failed(verifyName(*this, getPolicy())) || failed(verifySettings(*this)));
}

LogicalResult CacheOp::verify() {
  if (failed(verifyName(*this, getName())) ||
      failed(verifyMembers(*this,
                           {"kvx.model", "kvx.keys", "kvx.values", "kvx.layers", "kvx.evict"}))) {
    return failure();
  }
  if (firstOp<KeysOp>(getBody()) && firstOp<ValuesOp>(getBody())) return success();
  return refuse(*this) << "a cache needs both kvx.keys and kvx.values";
}

LogicalResult ModelOp::verify() {
  return failure(failed(checkBounds(getLoc(), kLayerCount, getLayers())) ||
                 failed(checkBounds(getLoc(), kQueryHeads, getQHeads())) ||
                 failed(checkBounds(getLoc(), kKvHeads, getKvHeads())) ||
                 failed(checkBounds(getLoc(), kHeadDim, getHeadDim())) ||
                 failed(checkBounds(getLoc(), kValueDim, getValueDim())) ||
                 failed(verifyAttention(*this)));
}

LogicalResult KeysOp::verify() { return verifyLayout(*this); }

LogicalResult ValuesOp::verify() { return verifyLayout(*this); }

LogicalResult LayersOp::verify() {
  const Bounds index{"a layer", -kLayerCount.most, kLayerCount.most - 1};
  const Bounds step{"the step", 1, kLayerCount.most};
  return failure(failed(checkBounds(getLoc(), index, getFirst())) ||
                 failed(checkBounds(getLoc(), index, getLast())) ||
                 failed(checkBounds(getLoc(), step, getStep())) ||
                 failed(verifyMembers(*this, {"kvx.keys", "kvx.values", "kvx.attention"})));
}

LogicalResult AttentionOp::verify() { return verifyAttention(*this); }

}  // namespace kvx

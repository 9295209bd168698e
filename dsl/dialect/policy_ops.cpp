// A policy, its signals and kvx.evict: how each op is parsed, printed and verified.
#include <array>
#include <cmath>

#include "dsl/dialect/clauses.h"
#include "dsl/dialect/kvx_dialect.h"
#include "dsl/dialect/limits.h"
#include "dsl/dialect/rules.h"

namespace kvx {
namespace {

using llvm::StringRef;
using mlir::failed;
using mlir::failure;
using mlir::LogicalResult;
using mlir::OpAsmParser;
using mlir::OpAsmPrinter;
using mlir::Operation;
using mlir::OperationState;
using mlir::ParseResult;
using mlir::success;

ParseResult parseRatio(OpAsmParser& parser, OperationState& state, StringRef name) {
  double ratio = 0;
  if (parseNumber(parser, ratio)) return failure();
  state.addAttribute(name, parser.getBuilder().getF64FloatAttr(ratio));
  return success();
}

// RATIO, COUNT tokens, or window.
ParseResult parseAmount(OpAsmParser& parser, OperationState& state, StringRef name) {
  mlir::Builder& builder = parser.getBuilder();
  if (!parser.parseOptionalKeyword("window")) {
    state.addAttribute(name, builder.getUnitAttr());
    return success();
  }
  const llvm::SMLoc location = parser.getCurrentLocation();
  double number = 0;
  if (parseNumber(parser, number)) return failure();
  if (parser.parseOptionalKeyword("tokens")) {
    state.addAttribute(name, builder.getF64FloatAttr(number));
    return success();
  }
  if (number < 0 || number > kBudgetTokens.most || number != std::floor(number)) {
    return parser.emitError(location) << "expected a whole number from 0 to " << kBudgetTokens.most;
  }
  state.addAttribute(name, builder.getSI32IntegerAttr(static_cast<int>(number)));
  return success();
}

void printAmount(OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
  printer << ' ';
  if (const auto ratio = llvm::dyn_cast<mlir::FloatAttr>(value)) {
    printNumber(printer, ratio.getValueAsDouble());
  } else if (const auto tokens = llvm::dyn_cast<mlir::IntegerAttr>(value)) {
    printer << tokens.getSInt() << " tokens";
  } else {
    printer << "window";
  }
}

ParseResult parsePooling(OpAsmParser& parser, OperationState& state, StringRef name) {
  const mlir::FailureOr<PoolingKind> kind = parseEnum<PoolingKind>(parser, state, name);
  if (mlir::failed(kind)) return failure();
  if (*kind == PoolingKind::None) return success();
  int size = 0;
  if (parser.parseLess() || parser.parseInteger(size) || parser.parseGreater()) return failure();
  state.addAttribute("pool_size", parser.getBuilder().getSI32IntegerAttr(size));
  return success();
}

void printPooling(OpAsmPrinter& printer, mlir::Operation* op, mlir::Attribute value) {
  printer << ' ' << stringifyEnum(llvm::cast<PoolingKindAttr>(value).getValue());
  if (const auto size = op->getAttrOfType<mlir::IntegerAttr>("pool_size")) {
    printer << '<' << size.getSInt() << '>';
  }
}

auto settingClauses() {
  return std::array{Clause{"heavy", parseAmount, printAmount},
                    Clause{"recent", parseAmount, printAmount},
                    countClause("pin_first"),
                    countClause("slack"),
                    countClause("min_length"),
                    numberClause("threshold"),
                    countClause("pyramid"),
                    enumClause<WhenKind>("at"),
                    enumClause<ScopeKind>("scope"),
                    Clause{"sure", parseRatio, printAmount},
                    countClause("window"),
                    countClause("every"),
                    numberClause("decay"),
                    Clause{"pool", parsePooling, printPooling},
                    flagClause("simulate")};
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
  if (!std::isfinite(asFloat(op.getThreshold()).value_or(0))) {
    return refuse(op) << "the threshold must be finite in f32";
  }
  return failure(
      failed(verifyAmount(op, op.getHeavyAttr())) || failed(verifyAmount(op, op.getRecentAttr())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getPinFirst())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getSlack())) ||
      failed(checkBounds(origin, kBudgetTokens, op.getMinLength())) ||
      failed(checkBounds(origin, kPyramid, op.getPyramid())) ||
      (op.getSureAttr() && failed(checkRatio(origin, op.getSureAttr().getValueAsDouble()))) ||
      failed(checkBounds(origin, kObservedQueries, op.getWindow())) ||
      failed(checkBounds(origin, kObservedEvery, op.getEvery())) ||
      failed(checkPoolSize(origin, op.getPoolSize())));
}

}  // namespace

ParseResult PolicyOp::parse(OpAsmParser& parser, OperationState& state) {
  mlir::StringAttr name;
  mlir::Region* body = state.addRegion();
  if (parser.parseSymbolName(name, "name", state.attributes) ||
      parseClauses(parser, state, settingClauses()) || parser.parseRegion(*body)) {
    return failure();
  }
  if (body->empty()) body->emplaceBlock();
  return success();
}

void PolicyOp::print(OpAsmPrinter& printer) {
  printer << ' ';
  printer.printSymbolName(getName());
  printClauses(printer, *this, settingClauses());
  printer << ' ';
  printer.printRegion(getBody());
}

LogicalResult PolicyOp::verify() {
  if (getName() == kNoPolicy) return refuse(*this) << "a policy cannot be called " << kNoPolicy;
  if (llvm::range_size(getBody().getOps<NormalizeOp>()) > kMaxNormalizations) {
    return refuse(*this) << "a policy may normalize at most " << kMaxNormalizations << " times";
  }
  return failure(failed(verifyName(*this, getName())) || failed(verifySettings(*this)) ||
                 failed(verifyProgram(*this, {}, StringRef("%priority"))));
}

ParseResult SignalOp::parse(OpAsmParser& parser, OperationState& state) {
  state.addTypes(parser.getBuilder().getF32Type());
  return success(mlir::succeeded(parseEnum<SignalKind>(parser, state, "signal")));
}

void SignalOp::print(OpAsmPrinter& printer) { printer << ' ' << stringifyEnum(getSignal()); }

ParseResult EvictOp::parse(OpAsmParser& parser, OperationState& state) {
  mlir::StringAttr policy;
  if (parser.parseSymbolName(policy)) return failure();
  state.addAttribute("policy", mlir::FlatSymbolRefAttr::get(policy));
  return parseClauses(parser, state, settingClauses());
}

void EvictOp::print(OpAsmPrinter& printer) {
  printer << ' ' << getPolicyAttr();
  printClauses(printer, *this, settingClauses());
}

LogicalResult EvictOp::verify() {
  return failure(failed(verifyName(*this, getPolicy())) || failed(verifySettings(*this)));
}

}  // namespace kvx

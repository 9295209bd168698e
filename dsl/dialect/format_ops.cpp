// A format and its programs: how each op is parsed, printed and verified.
#include <llvm/Support/MathExtras.h>

#include <algorithm>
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

constexpr float kLargestLevel = 65504;  // levels are multiplied as f16

// A program's arguments are all f32, so their types are not written.
ParseResult parseArguments(OpAsmParser& parser,
                           llvm::SmallVectorImpl<OpAsmParser::Argument>& arguments) {
  if (parser.parseArgumentList(arguments, OpAsmParser::Delimiter::Paren)) return failure();
  for (OpAsmParser::Argument& argument : arguments) {
    argument.type = parser.getBuilder().getF32Type();
  }
  return success();
}

void printArguments(OpAsmPrinter& printer, mlir::Region& body) {
  printer << " (" << mlir::ValueRange(body.getArguments()) << ')';
}

void nameArguments(mlir::Region& body, llvm::ArrayRef<StringRef> names,
                   mlir::OpAsmSetValueNameFn setName) {
  for (auto [argument, name] : llvm::zip(body.getArguments(), names)) setName(argument, name);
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

}  // namespace

ParseResult FormatOp::parse(OpAsmParser& parser, OperationState& state) {
  mlir::StringAttr name;
  if (parser.parseSymbolName(name, "sym_name", state.attributes) || parser.parseKeyword("levels")) {
    return failure();
  }
  const mlir::FailureOr<LevelKind> levels = parseEnum<LevelKind>(parser, state, "levels");
  if (mlir::failed(levels)) return failure();
  if (*levels == LevelKind::Table) {
    llvm::SmallVector<float> table;
    if (parser.parseCommaSeparatedList(OpAsmParser::Delimiter::Square,
                                       [&] { return parseNumber(parser, table.emplace_back()); })) {
      return failure();
    }
    state.addAttribute("table", parser.getBuilder().getDenseF32ArrayAttr(table));
  }
  if (!parser.parseOptionalKeyword("bits") && parseSpan(parser, state, "least_bits", "most_bits")) {
    return failure();
  }
  return parseBody(parser, state);
}

void FormatOp::print(OpAsmPrinter& printer) {
  printer << ' ';
  printer.printSymbolName(getSymName());
  printer << " levels " << stringifyEnum(getLevels());
  if (const auto table = getTable()) {
    printer << " [";
    llvm::interleaveComma(*table, printer, [&](float level) { printNumber(printer, level); });
    printer << ']';
  }
  if (getLeastBits() || getMostBits()) {
    printer << " bits";
    printSpan(printer, getLeastBits().value_or(kBits.least), getMostBits().value_or(kBits.most));
  }
  printBody(printer, getBody());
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

ParametersOp FormatOp::getParameters() { return firstOp<ParametersOp>(getBody()); }

EncodeOp FormatOp::getEncode() { return firstOp<EncodeOp>(getBody()); }

std::pair<int, int> FormatOp::getWidths() {
  int needed = kBits.least;
  if (getLevels() == LevelKind::E4M3 || getLevels() == LevelKind::E5M2) needed = 8;
  if (auto table = getTable()) needed = static_cast<int>(llvm::Log2_64_Ceil(table->size()));
  return {std::max(needed, getLeastBits().value_or(needed)), getMostBits().value_or(kBits.most)};
}

ParseResult ParametersOp::parse(OpAsmParser& parser, OperationState& state) {
  llvm::SmallVector<OpAsmParser::Argument> arguments;
  if (parseArguments(parser, arguments) || parser.parseArrow() || parser.parseLParen() ||
      mlir::failed(parseEnum<StoredType>(parser, state, "scale_type"))) {
    return failure();
  }
  if (!parser.parseOptionalComma() &&
      mlir::failed(parseEnum<StoredType>(parser, state, "offset_type"))) {
    return failure();
  }
  return failure(parser.parseRParen() || parseBody(parser, state, arguments));
}

void ParametersOp::print(OpAsmPrinter& printer) {
  printArguments(printer, getBody());
  printer << " -> (" << stringifyEnum(getScaleType());
  if (const auto offset = getOffsetType()) printer << ", " << stringifyEnum(*offset);
  printer << ')';
  printBody(printer, getBody());
}

void ParametersOp::getAsmBlockArgumentNames(mlir::Region& region,
                                            mlir::OpAsmSetValueNameFn setNameFn) {
  nameArguments(region, {"min", "max", "peak", "top"}, setNameFn);
}

LogicalResult ParametersOp::verify() {
  return verifyProgram(*this, {"%min", "%max", "%peak", "%top"}, resultNames(*this));
}

ParseResult EncodeOp::parse(OpAsmParser& parser, OperationState& state) {
  llvm::SmallVector<OpAsmParser::Argument> arguments;
  return failure(parseArguments(parser, arguments) || parseBody(parser, state, arguments));
}

void EncodeOp::print(OpAsmPrinter& printer) {
  printArguments(printer, getBody());
  printBody(printer, getBody());
}

void EncodeOp::getAsmBlockArgumentNames(mlir::Region& region, mlir::OpAsmSetValueNameFn setNameFn) {
  llvm::SmallVector<StringRef> names{"x", "scale", "offset"};
  names.resize(std::clamp(region.getNumArguments(), 2U, 4U) - 1);
  names.push_back("top");
  nameArguments(region, names, setNameFn);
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

}  // namespace kvx

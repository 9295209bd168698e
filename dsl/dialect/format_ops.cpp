// A format and its programs: how each op is parsed, printed and verified.
#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <cmath>
#include <utility>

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

llvm::SmallVector<llvm::ArrayRef<float>> tablesOf(FormatOp format) {
  if (!format.getTables()) return {};
  return llvm::map_to_vector(*format.getTables(), [](mlir::Attribute table) {
    return llvm::cast<mlir::DenseF32ArrayAttr>(table).asArrayRef();
  });
}

int bitsToIndex(llvm::ArrayRef<float> table) {
  return static_cast<int>(llvm::Log2_64_Ceil(table.size()));
}

// kvx.round's targets, by the names that they have as stored types.
std::array<std::pair<StringRef, mlir::Type>, 4> roundingTargets(mlir::MLIRContext* context) {
  return {{{"f16", mlir::Float16Type::get(context)},
           {"bf16", mlir::BFloat16Type::get(context)},
           {"e4m3", mlir::Float8E4M3FNType::get(context)},
           {"e8m0", mlir::Float8E8M0FNUType::get(context)}}};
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
    llvm::SmallVector<mlir::Attribute> tables;
    do {
      llvm::SmallVector<float> table;
      if (parser.parseCommaSeparatedList(OpAsmParser::Delimiter::Square, [&] {
            return parseNumber(parser, table.emplace_back());
          })) {
        return failure();
      }
      tables.push_back(parser.getBuilder().getDenseF32ArrayAttr(table));
    } while (!parser.parseOptionalKeyword("or"));
    state.addAttribute("tables", parser.getBuilder().getArrayAttr(tables));
    if (!parser.parseOptionalKeyword("ties")) {
      if (parser.parseKeyword("up")) return failure();
      state.addAttribute("ties_up", parser.getBuilder().getUnitAttr());
    }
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
  llvm::interleave(
      tablesOf(*this),
      [&](llvm::ArrayRef<float> table) {
        printer << " [";
        llvm::interleaveComma(table, printer, [&](float level) { printNumber(printer, level); });
        printer << ']';
      },
      [&] { printer << " or"; });
  if (getTiesUp()) printer << " ties up";
  if (getLeastBits() || getMostBits()) {
    printer << " bits";
    printSpan(printer, getLeastBits().value_or(kBits.least), getMostBits().value_or(kBits.most));
  }
  printBody(printer, getBody());
}

LogicalResult FormatOp::verify() {
  if (failed(verifyName(*this, getSymName())) ||
      failed(verifyMembers(*this, {"kvx.parameters", "kvx.encode", "kvx.refit"}))) {
    return failure();
  }
  if (!getEncode()) return refuse(*this) << "a format needs a kvx.encode";
  if (getRefit() && !getParameters()) return refuse(*this) << "a kvx.refit needs a kvx.parameters";
  if (tablesOf(*this).empty() == (getLevels() == LevelKind::Table)) {
    return refuse(*this) << "a table goes with 'levels table', and with no other levels";
  }
  int bits = 0;
  for (const llvm::ArrayRef<float> table : tablesOf(*this)) {
    if (failed(verifyTable(*this, table))) return failure();
    if (bitsToIndex(table) <= std::exchange(bits, bitsToIndex(table))) {
      return refuse(*this) << "each table must need more bits than the one before it";
    }
  }
  if (failed(checkBounds(getLoc(), kBits, getLeastBits())) ||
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

RefitOp FormatOp::getRefit() { return firstOp<RefitOp>(getBody()); }

llvm::ArrayRef<float> FormatOp::getTable(int bits) {
  llvm::ArrayRef<float> chosen;
  for (const llvm::ArrayRef<float> table : tablesOf(*this)) {
    if (chosen.empty() || bitsToIndex(table) <= bits) chosen = table;
  }
  return chosen;
}

std::pair<int, int> FormatOp::getWidths() {
  if (getLevels() == LevelKind::E2M1) {
    return {std::max(4, getLeastBits().value_or(4)), std::min(4, getMostBits().value_or(4))};
  }
  int needed = kBits.least;
  if (getLevels() == LevelKind::E4M3 || getLevels() == LevelKind::E5M2) needed = 8;
  if (getTables()) needed = bitsToIndex(getTable(0));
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

ParseResult RefitOp::parse(OpAsmParser& parser, OperationState& state) {
  return EncodeOp::parse(parser, state);
}

void RefitOp::print(OpAsmPrinter& printer) {
  printArguments(printer, getBody());
  printBody(printer, getBody());
}

void RefitOp::getAsmBlockArgumentNames(mlir::Region& region, mlir::OpAsmSetValueNameFn setNameFn) {
  nameArguments(region, {"scale", region.getNumArguments() > 2 ? "offset" : "top", "top"},
                setNameFn);
}

LogicalResult RefitOp::verify() {
  const auto results = resultNames(llvm::cast<FormatOp>((*this)->getParentOp()).getParameters());
  llvm::SmallVector<StringRef> arguments = results;
  arguments.push_back("%top");
  return verifyProgram(*this, arguments, results);
}

ParseResult SumOp::parse(OpAsmParser& parser, OperationState& state) {
  state.addTypes(parser.getBuilder().getF32Type());
  return EncodeOp::parse(parser, state);
}

void SumOp::print(OpAsmPrinter& printer) {
  printArguments(printer, getBody());
  printBody(printer, getBody());
}

LogicalResult SumOp::verify() {
  llvm::SmallVector<StringRef> arguments{"%x"};
  if (llvm::isa<RefitOp>((*this)->getParentOp())) arguments.push_back("%level");
  return verifyProgram(*this, arguments, StringRef("%term"));
}

ParseResult RoundOp::parse(OpAsmParser& parser, OperationState& state) {
  const mlir::Type number = parser.getBuilder().getF32Type();
  OpAsmParser::UnresolvedOperand value;
  if (parser.parseOperand(value) || parser.resolveOperand(value, number, state.operands) ||
      parser.parseKeyword("to")) {
    return failure();
  }
  const auto targets = roundingTargets(parser.getContext());
  const auto index = parseChoice(parser, llvm::to_vector(llvm::make_first_range(targets)));
  if (mlir::failed(index)) return failure();
  state.addAttribute("target", mlir::TypeAttr::get(targets.at(*index).second));
  state.addTypes(number);
  return success();
}

void RoundOp::print(OpAsmPrinter& printer) {
  for (const auto& [name, type] : roundingTargets(getContext())) {
    if (type == getTarget()) printer << ' ' << getValue() << " to " << name;
  }
}

LogicalResult RoundOp::verify() {
  const auto targets = roundingTargets(getContext());
  if (llvm::is_contained(llvm::make_second_range(targets), getTarget())) return success();
  return refuse(*this) << "kvx.round rounds to f16, bf16, e4m3 or e8m0, not " << getTarget();
}

}  // namespace kvx

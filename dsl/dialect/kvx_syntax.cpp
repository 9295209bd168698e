// How kvx's declarations are parsed and printed.
#include <array>

#include "dsl/dialect/clauses.h"
#include "dsl/dialect/kvx_dialect.h"
#include "dsl/dialect/limits.h"

namespace kvx {
namespace {

using llvm::StringRef;
using mlir::failure;
using mlir::OpAsmParser;
using mlir::OpAsmPrinter;
using mlir::OperationState;
using mlir::ParseResult;
using mlir::success;

void addCount(OperationState& state, StringRef name, int count) {
  state.addAttribute(name, mlir::Builder(state.getContext()).getSI32IntegerAttr(count));
}

// FIRST [to LAST]
ParseResult parseSpan(OpAsmParser& parser, OperationState& state, StringRef firstName,
                      StringRef lastName) {
  int first = 0;
  if (parser.parseInteger(first)) return failure();
  int last = first;
  if (!parser.parseOptionalKeyword("to") && parser.parseInteger(last)) return failure();
  addCount(state, firstName, first);
  addCount(state, lastName, last);
  return success();
}

void printSpan(OpAsmPrinter& printer, int first, int last) {
  printer << ' ' << first;
  if (last != first) printer << " to " << last;
}

ParseResult parseBody(OpAsmParser& parser, OperationState& state,
                      llvm::ArrayRef<OpAsmParser::Argument> arguments = {}) {
  mlir::Region* body = state.addRegion();
  if (parser.parseRegion(*body, arguments)) return failure();
  if (body->empty()) body->emplaceBlock();
  return success();
}

void printBody(OpAsmPrinter& printer, mlir::Region& body) {
  printer << ' ';
  printer.printRegion(body, /*printEntryBlockArgs=*/false);
}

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

// 32x1 is lexed as the integer 32 and the word x1.
ParseResult parseGroup(OpAsmParser& parser, OperationState& state, StringRef name) {
  const llvm::SMLoc location = parser.getCurrentLocation();
  int tokens = 0;
  int channels = kWholeHead;
  StringRef word;
  const mlir::OptionalParseResult number = parser.parseOptionalInteger(tokens);
  if (number.has_value() && *number) return failure();
  if (!number.has_value() || parser.parseOptionalKeyword(&word) || !word.consume_front("x") ||
      (word != "D" && (word.getAsInteger(10, channels) || channels == kWholeHead))) {
    return parser.emitError(location,
                            "expected a group of TOKENSxCHANNELS, such as 1x32, 32x1, 1xD or 32xD");
  }
  state.addAttribute(name, parser.getBuilder().getDenseI32ArrayAttr({tokens, channels}));
  return success();
}

void printGroup(OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
  const auto group = llvm::cast<mlir::DenseI32ArrayAttr>(value);
  printer << ' ' << group[0] << 'x' << (group[1] == kWholeHead ? "D" : std::to_string(group[1]));
}

ParseResult parseResidual(OpAsmParser& parser, OperationState& state, StringRef name) {
  const mlir::FailureOr<ResidualKind> kind = parseEnum<ResidualKind>(parser, state, name);
  if (mlir::failed(kind)) return failure();
  if (*kind == ResidualKind::None) return success();
  int tokens = 0;
  if (parser.parseLess() || parser.parseInteger(tokens) || parser.parseGreater()) return failure();
  addCount(state, "residual_tokens", tokens);
  return success();
}

void printResidual(OpAsmPrinter& printer, mlir::Operation* op, mlir::Attribute value) {
  printer << ' ' << stringifyEnum(llvm::cast<ResidualKindAttr>(value).getValue());
  if (const auto tokens = op->getAttrOfType<mlir::IntegerAttr>("residual_tokens")) {
    printer << '<' << tokens.getSInt() << '>';
  }
}

ParseResult parseRotation(OpAsmParser& parser, OperationState& state, StringRef name) {
  const mlir::FailureOr<std::uint32_t> choice = parseChoice(parser, {"hadamard", "none"});
  if (mlir::failed(choice)) return failure();
  llvm::SmallVector<int> rotation;
  if (*choice == 0) {
    rotation = {0, 1};
    if (parser.parseLess() || parser.parseInteger(rotation[0])) return failure();
    if (!parser.parseOptionalComma() &&
        (parser.parseKeyword("stride") || parser.parseInteger(rotation[1]))) {
      return failure();
    }
    if (parser.parseGreater()) return failure();
  }
  state.addAttribute(name, parser.getBuilder().getDenseI32ArrayAttr(rotation));
  return success();
}

void printRotation(OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
  const auto rotation = llvm::cast<mlir::DenseI32ArrayAttr>(value);
  if (rotation.empty()) {
    printer << " none";
    return;
  }
  printer << " hadamard<" << rotation[0];
  if (rotation[1] != 1) printer << ", stride " << rotation[1];
  printer << '>';
}

auto layoutClauses() {
  return std::array{flagClause("none"), countClause("bits"),
                    Clause{"group", parseGroup, printGroup},
                    Clause{"residual", parseResidual, printResidual},
                    Clause{"rotation", parseRotation, printRotation}};
}

auto modelClauses() {
  return std::array{countClause("layers"),         countClause("q_heads"),
                    countClause("kv_heads"),       countClause("head_dim"),
                    countClause("value_dim"),      enumClause<ModelType>("dtype"),
                    countClause("sliding_window"), numberClause("softcap"),
                    numberClause("scale"),         flagClause("sinks")};
}

auto attentionClauses() {
  return std::array{countClause("sliding_window"), numberClause("softcap"), numberClause("scale")};
}

ParseResult parseLayout(OpAsmParser& parser, OperationState& state) {
  mlir::StringAttr format;
  if (!parser.parseOptionalSymbolName(format)) {
    state.addAttribute("format", mlir::FlatSymbolRefAttr::get(format));
  }
  return parseClauses(parser, state, layoutClauses());
}

void printLayout(OpAsmPrinter& printer, mlir::Operation* op, mlir::FlatSymbolRefAttr format) {
  if (format) printer << ' ' << format;
  printClauses(printer, op, layoutClauses());
}

void nameArguments(mlir::Region& body, llvm::ArrayRef<StringRef> names,
                   mlir::OpAsmSetValueNameFn setName) {
  for (auto [argument, name] : llvm::zip(body.getArguments(), names)) setName(argument, name);
}

}  // namespace

// Checked here as well as by the verifier, since what follows a future version may not parse.
ParseResult VersionOp::parse(OpAsmParser& parser, OperationState& state) {
  int number = 0;
  if (parser.parseInteger(number)) return failure();
  addCount(state, "number", number);
  return checkVersion(state.location, number);
}

void VersionOp::print(OpAsmPrinter& printer) { printer << ' ' << getNumber(); }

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

ParseResult CacheOp::parse(OpAsmParser& parser, OperationState& state) {
  mlir::StringAttr name;
  return failure(parser.parseSymbolName(name, "name", state.attributes) ||
                 parseBody(parser, state));
}

void CacheOp::print(OpAsmPrinter& printer) {
  printer << ' ';
  printer.printSymbolName(getName());
  printBody(printer, getBody());
}

ParseResult ModelOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseClauses(parser, state, modelClauses());
}

void ModelOp::print(OpAsmPrinter& printer) { printClauses(printer, *this, modelClauses()); }

ParseResult KeysOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseLayout(parser, state);
}

void KeysOp::print(OpAsmPrinter& printer) { printLayout(printer, *this, getFormatAttr()); }

ParseResult ValuesOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseLayout(parser, state);
}

void ValuesOp::print(OpAsmPrinter& printer) { printLayout(printer, *this, getFormatAttr()); }

ParseResult LayersOp::parse(OpAsmParser& parser, OperationState& state) {
  int step = 1;
  if (parseSpan(parser, state, "first", "last")) return failure();
  if (!parser.parseOptionalKeyword("step") && parser.parseInteger(step)) return failure();
  addCount(state, "step", step);
  return parseBody(parser, state);
}

void LayersOp::print(OpAsmPrinter& printer) {
  printSpan(printer, getFirst(), getLast());
  if (getStep() != 1) printer << " step " << getStep();
  printBody(printer, getBody());
}

ParseResult AttentionOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseClauses(parser, state, attentionClauses());
}

void AttentionOp::print(OpAsmPrinter& printer) { printClauses(printer, *this, attentionClauses()); }

}  // namespace kvx

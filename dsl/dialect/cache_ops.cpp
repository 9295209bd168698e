// A cache, its model and its layouts: how each op is parsed, printed and verified.
#include <array>
#include <bit>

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
    rotation = {kWholeHead, 1, 0};
    if (parser.parseLess()) return failure();
    if (parser.parseOptionalKeyword("D")) {
      if (parser.parseInteger(rotation[0])) return failure();
      if (rotation[0] == kWholeHead) rotation[0] = -1;  // for the verifier to refuse
    }
    while (!parser.parseOptionalComma()) {
      const mlir::FailureOr<std::uint32_t> option = parseChoice(parser, {"stride", "signed"});
      if (mlir::failed(option) || (*option == 0 && parser.parseInteger(rotation[1])))
        return failure();
      if (*option == 1) rotation[2] = 1;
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
  printer << " hadamard<" << (rotation[0] == kWholeHead ? "D" : std::to_string(rotation[0]));
  if (rotation[1] != 1) printer << ", stride " << rotation[1];
  printer << (rotation[2] != 0 ? ", signed>" : ">");
}

ParseResult parseMean(OpAsmParser& parser, OperationState& state, StringRef name) {
  int tokens = 0;
  if (!parser.parseOptionalKeyword("auto")) {
    tokens = kMeanForHead;
  } else if (parser.parseOptionalKeyword("none")) {
    const llvm::SMLoc location = parser.getCurrentLocation();
    const mlir::OptionalParseResult number = parser.parseOptionalInteger(tokens);
    if (!number.has_value())
      return parser.emitError(location, "expected a count of tokens, auto or none");
    if (*number || failed(checkBounds(state.location, kMeanTokens, tokens))) return failure();
  }
  addCount(state, name, tokens);
  return success();
}

void printMean(OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
  const auto tokens = llvm::cast<mlir::IntegerAttr>(value).getSInt();
  printer << ' '
          << (tokens == 0              ? "none"
              : tokens == kMeanForHead ? "auto"
                                       : std::to_string(tokens));
}

auto layoutClauses() {
  return std::array{flagClause("none"),
                    countClause("bits"),
                    Clause{"group", parseGroup, printGroup},
                    Clause{"residual", parseResidual, printResidual},
                    Clause{"rotation", parseRotation, printRotation},
                    Clause{"mean", parseMean, printMean}};
}

auto modelClauses() {
  return std::array{
      countClause("layers"),         countClause("q_heads"),   countClause("kv_heads"),
      countClause("head_dim"),       countClause("value_dim"), enumClause<ModelType>("dtype"),
      countClause("sliding_window"), countClause("chunk"),     numberClause("softcap"),
      numberClause("scale"),         flagClause("sinks"),      flagClause("latent")};
}

auto attentionClauses() {
  return std::array{flagClause("none"),       countClause("q_heads"),
                    countClause("kv_heads"),  countClause("head_dim"),
                    countClause("value_dim"), countClause("sliding_window"),
                    countClause("chunk"),     numberClause("softcap"),
                    numberClause("scale"),    flagClause("sinks")};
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
  if (rotation.size() == 3 && rotation[0] == kWholeHead) {
    if (rotation[1] == 1) return success();
    return refuse(op) << "hadamard<D> takes no stride";
  }
  if (rotation.size() == 3 && rotation[0] >= 2 &&
      std::has_single_bit(static_cast<unsigned>(rotation[0])) && rotation[1] >= 1 &&
      rotation[1] <= kHeadDim.most / rotation[0]) {
    return success();
  }
  return refuse(op) << "a rotation's size is a power of two from 2, its stride is at least 1, and "
                    << "their product is at most " << kHeadDim.most;
}

template <class LayoutOp>
LogicalResult verifyLayout(LayoutOp op) {
  const bool hasClauses =
      op.getBits() || op.getGroup() || op.getResidual() || op.getRotation() || op.getMean();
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
                 (op.getMean().value_or(0) != 0 && op.getMean() != kMeanForHead &&
                  failed(checkBounds(op.getLoc(), kMeanTokens, op.getMean()))) ||
                 (op.getGroup() && failed(verifyGroup(op, *op.getGroup()))) ||
                 (op.getRotation() && failed(verifyRotation(op, *op.getRotation()))));
}

template <class Op>
LogicalResult verifyAttention(Op op) {
  if (op.getSlidingWindow() && op.getChunk()) {
    return refuse(op) << "a layer has a sliding_window or a chunk, and not both";
  }
  return failure(failed(checkBounds(op.getLoc(), kQueryHeads, op.getQHeads())) ||
                 failed(checkBounds(op.getLoc(), kKvHeads, op.getKvHeads())) ||
                 failed(checkBounds(op.getLoc(), kHeadDim, op.getHeadDim())) ||
                 failed(checkBounds(op.getLoc(), kValueDim, op.getValueDim())) ||
                 failed(checkBounds(op.getLoc(), kWindow, op.getSlidingWindow())) ||
                 failed(checkBounds(op.getLoc(), kChunk, op.getChunk())) ||
                 failed(checkSoftcap(op.getLoc(), asFloat(op.getSoftcap()))) ||
                 failed(checkScale(op.getLoc(), asFloat(op.getScale()))));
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

LogicalResult VersionOp::verify() {
  if ((*this)->getPrevNode()) return refuse(*this) << "kvx.version must come first in the file";
  return checkVersion(getLoc(), getNumber());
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

LogicalResult CacheOp::verify() {
  if (failed(verifyName(*this, getName())) ||
      failed(verifyMembers(*this, {"kvx.model", "kvx.keys", "kvx.values", "kvx.exact", "kvx.layers",
                                   "kvx.evict"}))) {
    return failure();
  }
  if (firstOp<KeysOp>(getBody()) && firstOp<ValuesOp>(getBody())) return success();
  return refuse(*this) << "a cache needs both kvx.keys and kvx.values";
}

ParseResult ModelOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseClauses(parser, state, modelClauses());
}

void ModelOp::print(OpAsmPrinter& printer) { printClauses(printer, *this, modelClauses()); }

LogicalResult ModelOp::verify() {
  return failure(failed(checkBounds(getLoc(), kLayerCount, getLayers())) ||
                 failed(verifyAttention(*this)));
}

ParseResult KeysOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseLayout(parser, state);
}

void KeysOp::print(OpAsmPrinter& printer) { printLayout(printer, *this, getFormatAttr()); }

LogicalResult KeysOp::verify() { return verifyLayout(*this); }

ParseResult ValuesOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseLayout(parser, state);
}

void ValuesOp::print(OpAsmPrinter& printer) { printLayout(printer, *this, getFormatAttr()); }

LogicalResult ValuesOp::verify() { return verifyLayout(*this); }

ParseResult ExactOp::parse(OpAsmParser& parser, OperationState& state) {
  int tokens = 0;
  if (parser.parseKeyword("first") || parser.parseInteger(tokens)) return failure();
  addCount(state, "first", tokens);
  return success();
}

void ExactOp::print(OpAsmPrinter& printer) { printer << " first " << getFirst(); }

LogicalResult ExactOp::verify() { return checkBounds(getLoc(), kExactFirst, getFirst()); }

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

LogicalResult LayersOp::verify() {
  const Bounds index{"a layer", -kLayerCount.most, kLayerCount.most - 1};
  const Bounds step{"the step", 1, kLayerCount.most};
  return failure(failed(checkBounds(getLoc(), index, getFirst())) ||
                 failed(checkBounds(getLoc(), index, getLast())) ||
                 failed(checkBounds(getLoc(), step, getStep())) ||
                 failed(verifyMembers(*this, {"kvx.keys", "kvx.values", "kvx.attention"})));
}

ParseResult AttentionOp::parse(OpAsmParser& parser, OperationState& state) {
  return parseClauses(parser, state, attentionClauses());
}

void AttentionOp::print(OpAsmPrinter& printer) { printClauses(printer, *this, attentionClauses()); }

LogicalResult AttentionOp::verify() {
  if (getNone() && (*this)->getAttrDictionary().size() > 1) {
    return refuse(*this)
           << "'none' says that the layers have no KV cache, so it takes no other clause";
  }
  return verifyAttention(*this);
}

}  // namespace kvx

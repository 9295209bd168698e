#include "dsl/dialect/clauses.h"

#include <llvm/ADT/StringExtras.h>
#include <mlir/IR/Builders.h>

#include <array>
#include <charconv>

namespace kvx {
namespace {

using mlir::OpAsmParser;
using mlir::OpAsmPrinter;
using mlir::OperationState;
using mlir::ParseResult;

// The next word or number, which MLIR's parser cannot show without consuming it. Source buffers end
// in a null.
llvm::StringRef peekWord(OpAsmParser& parser) {
  const char* begin = parser.getCurrentLocation().getPointer();
  const char* end = begin;
  while (llvm::isAlnum(*end) || *end == '_' || *end == '.' || *end == '-') ++end;
  return {begin, static_cast<std::size_t>(end - begin)};
}

// The op that follows starts with a result, a quote, or a name with a dot in it.
bool atClause(OpAsmParser& parser) {
  const llvm::StringRef word = peekWord(parser);
  return !word.empty() && !(llvm::isAlpha(word.front()) && word.contains('.'));
}

}  // namespace

std::string alternatives(llvm::ArrayRef<llvm::StringRef> words) {
  if (words.size() == 1) return words.front().str();
  return llvm::join(words.drop_back(), ", ") + " or " + words.back().str();
}

mlir::FailureOr<std::uint32_t> parseChoice(OpAsmParser& parser,
                                           llvm::ArrayRef<llvm::StringRef> words) {
  for (auto [index, word] : llvm::enumerate(words)) {
    if (mlir::succeeded(parser.parseOptionalKeyword(word))) {
      return static_cast<std::uint32_t>(index);
    }
  }
  auto error = parser.emitError(parser.getCurrentLocation()) << "expected " << alternatives(words);
  if (atClause(parser)) error << ", not '" << peekWord(parser) << "'";
  return error;
}

ParseResult parseClauses(OpAsmParser& parser, OperationState& state,
                         llvm::ArrayRef<Clause> clauses) {
  const auto keywords = llvm::map_to_vector(
      clauses, [](const Clause& clause) -> llvm::StringRef { return clause.keyword; });
  while (atClause(parser)) {
    const llvm::SMLoc location = parser.getCurrentLocation();
    const mlir::FailureOr<std::uint32_t> index = parseChoice(parser, keywords);
    if (mlir::failed(index)) return mlir::failure();
    const Clause& clause = clauses[*index];
    if (state.attributes.get(clause.keyword)) {
      return parser.emitError(location) << "'" << clause.keyword << "' is given twice";
    }
    if (clause.parse(parser, state, clause.keyword)) return mlir::failure();
  }
  return mlir::success();
}

void printClauses(OpAsmPrinter& printer, mlir::Operation* op, llvm::ArrayRef<Clause> clauses) {
  for (const Clause& clause : clauses) {
    if (const mlir::Attribute value = op->getAttr(clause.keyword)) {
      printer << ' ' << clause.keyword;
      clause.print(printer, op, value);
    }
  }
}

template <class Real>
ParseResult parseNumber(OpAsmParser& parser, Real& number) {
  const llvm::StringRef word = peekWord(parser);
  if (word.contains('.')) {
    double real = 0;
    if (parser.parseFloat(real)) return mlir::failure();
    number = static_cast<Real>(real);
    return mlir::success();
  }
  std::int64_t whole = 0;
  if (word.getAsInteger(10, whole)) {
    return parser.emitError(parser.getCurrentLocation(),
                            "expected a number, such as 50, 0.125 or 1.0e-3");
  }
  number = static_cast<Real>(whole);
  return parser.parseInteger(whole);
}

template <class Real>
void printNumber(OpAsmPrinter& printer, Real number) {
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number).ptr);
  const std::size_t exponent = text.find('e');
  if (exponent != std::string::npos && text.find('.') == std::string::npos) {
    text.insert(exponent, ".0");
  }
  printer << text;
}

template ParseResult parseNumber(OpAsmParser&, float&);
template ParseResult parseNumber(OpAsmParser&, double&);
template void printNumber(OpAsmPrinter&, float);
template void printNumber(OpAsmPrinter&, double);

Clause countClause(llvm::StringLiteral keyword) {
  return {keyword,
          [](OpAsmParser& parser, OperationState& state, llvm::StringRef name) -> ParseResult {
            int count = 0;
            if (parser.parseInteger(count)) return mlir::failure();
            state.addAttribute(name, parser.getBuilder().getSI32IntegerAttr(count));
            return mlir::success();
          },
          [](OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
            printer << ' ' << llvm::cast<mlir::IntegerAttr>(value).getSInt();
          }};
}

Clause numberClause(llvm::StringLiteral keyword) {
  return {keyword,
          [](OpAsmParser& parser, OperationState& state, llvm::StringRef name) -> ParseResult {
            float number = 0;
            if (parseNumber(parser, number)) return mlir::failure();
            state.addAttribute(name, parser.getBuilder().getF32FloatAttr(number));
            return mlir::success();
          },
          [](OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
            printer << ' ';
            printNumber(printer, llvm::cast<mlir::FloatAttr>(value).getValue().convertToFloat());
          }};
}

Clause flagClause(llvm::StringLiteral keyword) {
  return {keyword,
          [](OpAsmParser& parser, OperationState& state, llvm::StringRef name) -> ParseResult {
            state.addAttribute(name, parser.getBuilder().getUnitAttr());
            return mlir::success();
          },
          [](OpAsmPrinter&, mlir::Operation*, mlir::Attribute) {}};
}

void addCount(mlir::OperationState& state, llvm::StringRef name, int count) {
  state.addAttribute(name, mlir::Builder(state.getContext()).getSI32IntegerAttr(count));
}

mlir::ParseResult parseSpan(mlir::OpAsmParser& parser, mlir::OperationState& state,
                            llvm::StringRef firstName, llvm::StringRef lastName) {
  int first = 0;
  if (parser.parseInteger(first)) return mlir::failure();
  int last = first;
  if (!parser.parseOptionalKeyword("to") && parser.parseInteger(last)) return mlir::failure();
  addCount(state, firstName, first);
  addCount(state, lastName, last);
  return mlir::success();
}

void printSpan(mlir::OpAsmPrinter& printer, int first, int last) {
  printer << ' ' << first;
  if (last != first) printer << " to " << last;
}

mlir::ParseResult parseBody(mlir::OpAsmParser& parser, mlir::OperationState& state,
                            llvm::ArrayRef<mlir::OpAsmParser::Argument> arguments) {
  mlir::Region* body = state.addRegion();
  if (parser.parseRegion(*body, arguments)) return mlir::failure();
  if (body->empty()) body->emplaceBlock();
  return mlir::success();
}

void printBody(mlir::OpAsmPrinter& printer, mlir::Region& body) {
  printer << ' ';
  printer.printRegion(body, /*printEntryBlockArgs=*/false);
}

}  // namespace kvx

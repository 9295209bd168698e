// The syntax that kvx's declarations share: `keyword value` clauses, optional and in any order.
#pragma once

#include <mlir/IR/OpImplementation.h>

#include <cstdint>
#include <optional>
#include <string>

namespace kvx {

// A clause sets the attribute of its own name, and perhaps others.
struct Clause {
  llvm::StringLiteral keyword;
  mlir::ParseResult (*parse)(mlir::OpAsmParser&, mlir::OperationState&, llvm::StringRef keyword);
  void (*print)(mlir::OpAsmPrinter&, mlir::Operation*, mlir::Attribute value);
};

mlir::ParseResult parseClauses(mlir::OpAsmParser& parser, mlir::OperationState& state,
                               llvm::ArrayRef<Clause> clauses);
void printClauses(mlir::OpAsmPrinter& printer, mlir::Operation* op, llvm::ArrayRef<Clause> clauses);

Clause countClause(llvm::StringLiteral keyword);
Clause numberClause(llvm::StringLiteral keyword);
Clause flagClause(llvm::StringLiteral keyword);

// Unlike MLIR's own, these take and give 50 as well as 50.0, in the fewest digits.
template <class Real>
mlir::ParseResult parseNumber(mlir::OpAsmParser& parser, Real& number);
template <class Real>
void printNumber(mlir::OpAsmPrinter& printer, Real number);

void addCount(mlir::OperationState& state, llvm::StringRef name, int count);

// FIRST [to LAST]
mlir::ParseResult parseSpan(mlir::OpAsmParser& parser, mlir::OperationState& state,
                            llvm::StringRef firstName, llvm::StringRef lastName);
void printSpan(mlir::OpAsmPrinter& printer, int first, int last);

mlir::ParseResult parseBody(mlir::OpAsmParser& parser, mlir::OperationState& state,
                            llvm::ArrayRef<mlir::OpAsmParser::Argument> arguments = {});
void printBody(mlir::OpAsmPrinter& printer, mlir::Region& body);

// "a, b or c".
std::string alternatives(llvm::ArrayRef<llvm::StringRef> words);

// Parses one of `words`, and gives its index.
mlir::FailureOr<std::uint32_t> parseChoice(mlir::OpAsmParser& parser,
                                           llvm::ArrayRef<llvm::StringRef> words);

// Parses a case of an ODS enum into the attribute `name`.
template <class Enum>
mlir::FailureOr<Enum> parseEnum(mlir::OpAsmParser& parser, mlir::OperationState& state,
                                llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> words;
  for (std::uint32_t i = 0; !stringifyEnum(Enum{i}).empty(); ++i) {
    words.push_back(stringifyEnum(Enum{i}));
  }
  const mlir::FailureOr<std::uint32_t> index = parseChoice(parser, words);
  if (mlir::failed(index)) return mlir::failure();
  state.addAttribute(name, parser.getBuilder().getI32IntegerAttr(static_cast<int>(*index)));
  return Enum{*index};
}

template <class Enum>
Clause enumClause(llvm::StringLiteral keyword) {
  return {keyword,
          [](mlir::OpAsmParser& parser, mlir::OperationState& state, llvm::StringRef name) {
            return mlir::ParseResult(
                mlir::success(mlir::succeeded(parseEnum<Enum>(parser, state, name))));
          },
          [](mlir::OpAsmPrinter& printer, mlir::Operation*, mlir::Attribute value) {
            const auto index = llvm::cast<mlir::IntegerAttr>(value).getInt();
            printer << ' ' << stringifyEnum(static_cast<Enum>(index));
          }};
}

}  // namespace kvx

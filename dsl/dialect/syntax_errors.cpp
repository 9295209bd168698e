#include "dsl/dialect/syntax_errors.h"

#include <llvm/ADT/StringExtras.h>
#include <mlir/IR/MLIRContext.h>
#include <mlir/IR/OperationSupport.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace kvx {
namespace {

using llvm::StringRef;
using Cause = std::optional<std::string>;

constexpr std::size_t kMaxQuotedBytes = 40;

bool isInWord(char c) { return llvm::isAlnum(c) || StringRef("_.-%").contains(c); }

// The text on either side of an error, which MLIR may place at the end of the token before.
struct Place {
  Place(StringRef text, mlir::FileLineColLoc location) : rest(text) {
    for (unsigned line = 1; line < location.getLine(); ++line) rest = rest.split('\n').second;
    rest = rest.substr(location.getColumn() - 1);
    before = text.drop_back(rest.size());
    next = rest.ltrim();
    while (next.starts_with("//")) next = next.split('\n').second.ltrim();
    word = next.take_while(isInWord).take_front(kMaxQuotedBytes).str();
  }

  [[nodiscard]] bool followsDigit() const {
    return !before.empty() && llvm::isDigit(before.back());
  }
  [[nodiscard]] bool follows(StringRef keyword) const { return before.rtrim().ends_with(keyword); }

  StringRef before, rest;
  StringRef next;  // `rest` from its first token on
  std::string word;
};

Cause slipInNumber(StringRef message, const Place& at) {
  if (message.contains("ellipsis") && !at.word.empty() && llvm::isDigit(at.word[0])) {
    return "a number needs a digit before its point: write 0." + at.word;
  }
  if (message.contains("integer literal for a floating point")) {
    return "an f32 constant needs a point: write " + at.word + ".0";
  }
  if (message.ends_with("expected integer value") && !at.word.empty()) {
    return "expected a whole number, not '" + at.word + "'";
  }
  if (!at.followsDigit() || at.rest.empty()) return std::nullopt;
  if (at.rest.size() > 1 && at.rest[0] == ',' && llvm::isDigit(at.rest[1])) {
    return "a number has a comma; write decimals with a point, and no separator of thousands";
  }
  if (at.rest[0] == '%') return "a spec has no percentages: write 25% as 0.25";
  if (at.rest[0] == '/' && !at.rest.starts_with("//") && !at.rest.starts_with("/*")) {
    return "a spec has no fractions: write 1/4 as 0.25";
  }
  if (at.rest.starts_with_insensitive("e"))
    return "an exponent needs a point: write 1e-8 as 1.0e-8";
  if (llvm::isAlpha(at.rest[0]) || at.rest[0] == '_') {
    return "'" + at.word + "' follows a number; write the number in full, with only digits";
  }
  return std::nullopt;
}

Cause slipInPunctuation(StringRef message, const Place& at) {
  if (at.next.starts_with("# ") || at.next.starts_with("/*")) return "comments start with //";
  const std::string mark = at.next.take_front().str();
  if (message == "unexpected character") {
    if (llvm::isPrint(mark[0])) return "a spec has no '" + mark + "'";
    return "this character is not plain ASCII; it may be a no-break space, a dash or a times sign";
  }
  if (message.starts_with("custom op") && (mark == "=" || mark == ":")) {
    return "a clause's value follows its name with no '" + mark + "', as in 'bits 4'";
  }
  if (message == "expected '<'") return "expected a number in angle brackets, as in block<128>";
  if (message.contains("'@'-identifier")) return "a name starts with @: write @" + at.word;
  if (message != "expected operation name in quotes") return std::nullopt;
  if (mark.empty()) return "the file ends here, but a '{' is not closed";
  if (mark == "}") return "a '}' follows that closes nothing";
  if (mark == ",") return "clauses are separated by spaces, with no commas";
  if (mark == ":") return "this op takes no type";
  return "expected an op, not '" + (at.word.empty() ? mark : at.word) + "'";
}

Cause slipInProgram(StringRef message, const Place& at) {
  if (message == "expected non-function type") {
    return "'" + at.word + "' is not a type; a program works in f32, i32 and i1";
  }
  if (message == "expected ':'") return "expected the op's type, as in ': f32'";
  if (message.ends_with("'f32' vs 'f64'")) return at.word + " is an f64; give its constant ': f32'";
  if (message == "expected SSA operand") {
    return "expected a value such as %x, not '" + at.word + "'; a number needs an arith.constant";
  }
  if (message == "use of undeclared SSA value name") return at.word + " is not defined";
  if (message == "expected ')' in argument list" && at.next.starts_with(":")) {
    return "a program's arguments are all f32, and take no type";
  }
  return std::nullopt;
}

// The op that is fewest edits away, with or without its dialect; empty if none is within `most`.
StringRef nearestOp(mlir::MLIRContext& context, StringRef given, unsigned most) {
  const StringRef bare = given.substr(given.rfind('.') + 1);
  std::pair<unsigned, StringRef> nearest{most + 1, ""};
  for (const StringRef dialect : {"kvx", "arith", "math"}) {
    // getRegisteredOperationsByDialect misses a dialect, depending on which others are loaded.
    for (const auto& op : context.getRegisteredOperations()) {
      if (op.getDialectNamespace() != dialect) continue;
      nearest =
          std::min(nearest, {op.stripDialect().edit_distance_insensitive(bare), op.getStringRef()});
    }
  }
  return nearest.second;
}

Cause slipInName(StringRef message, const Place& at, mlir::MLIRContext& context) {
  if (message.ends_with("' is unknown") || message.contains("not found for custom op")) {
    const StringRef nearest =
        at.word == "return" ? "kvx.yield" : nearestOp(context, at.word, at.word.size() / 4);
    return "there is no op '" + at.word + "'" +
           (nearest.empty() ? "" : "; did you mean " + nearest.str() + "?");
  }
  if (!message.ends_with(", not '" + at.word + "'")) return std::nullopt;
  if (const StringRef op = nearestOp(context, at.word, 0); op.starts_with("kvx.")) {
    return "'" + at.word + "' is no clause here; did you mean " + op.str() + "?";
  }
  if (at.follows("kvx.keys") || at.follows("kvx.values")) {
    return "expected a format such as @min_max, none or a clause, not '" + at.word + "'";
  }
  return std::nullopt;
}

}  // namespace

std::string explainSyntaxError(const mlir::Diagnostic& error, StringRef text) {
  const std::string message = error.str();
  if (const auto location = llvm::dyn_cast<mlir::FileLineColLoc>(error.getLocation());
      location && location.getLine() != 0) {
    const Place at(text, location);
    if (Cause cause = slipInNumber(message, at)) return *cause;
    if (Cause cause = slipInPunctuation(message, at)) return *cause;
    if (Cause cause = slipInProgram(message, at)) return *cause;
    if (Cause cause = slipInName(message, at, *location.getContext())) return *cause;
  }
  StringRef plain = message;
  plain.consume_front("custom op ");
  return plain.str();
}

}  // namespace kvx

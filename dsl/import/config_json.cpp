// The text of a config.json, as Python writes it and people edit it.
#include <algorithm>

#include "dsl/dialect/limits.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"
#include "support/json_syntax.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

constexpr int kMaxNonFinite = 4096;

void checkNesting(const json& value, int depth) {
  if (!value.is_structured()) return;
  if (depth > kMaxNesting) {
    throw Refusal("nests deeper than the limit of " + llvm::Twine(kMaxNesting));
  }
  for (const json& member : value) checkNesting(member, depth + 1);
}

// A string, a comment, a word for a number that is not finite, or else the text up to the next.
StringRef firstToken(StringRef text) {
  const auto through = [&](StringRef end) {
    return text.take_front(std::min(text.find(end, 2), text.size()) + end.size());
  };
  if (text.starts_with("//")) return through("\n");
  if (text.starts_with("/*")) return through("*/");
  if (text.front() == '"') {
    std::size_t end = 1;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
    return text.take_front(end + 1);
  }
  for (const StringRef word : {"-Infinity", "Infinity", "NaN"}) {
    if (text.starts_with(word)) return word;
  }
  return text.take_front(text.find_first_of("\"/-IN", 1));
}

struct Rewritten {
  std::string marked;    // each number that is not finite is an object, with its line
  std::string sameSize;  // each is a 0, so that a syntax error keeps its column
};

// Python writes Infinity and NaN, which JSON lacks, and transformers 5 writes an object for each.
// Both are common in keys that have nothing to do with attention.
Rewritten rewriteNonFinite(StringRef text) {
  const std::string quotedKey = "\"" + std::string(kNonFiniteKey) + "\"";
  Rewritten rewritten;
  std::size_t line = 1;
  for (int found = 0; !text.empty();) {
    const StringRef token = firstToken(text);
    text = text.drop_front(token.size());
    const bool isWord = token == "-Infinity" || token == "Infinity" || token == "NaN";
    const bool isKey = token == quotedKey && text.ltrim().starts_with(":");
    if ((isWord || isKey) && ++found > kMaxNonFinite) {
      throw Refusal("has more infinities and NaNs than the limit of " + llvm::Twine(kMaxNonFinite));
    }
    if (isWord || isKey) {
      const std::string start = "\"line\":" + std::to_string(line) + "," + quotedKey;
      rewritten.marked += isKey ? start : "{" + start + ":\"" + token.str() + "\"}";
    } else {
      rewritten.marked += token;
    }
    rewritten.sameSize += isWord ? " 0" + std::string(token.size() - 2, ' ') : token.str();
    line += token.count('\n');
  }
  return rewritten;
}

}  // namespace

json readConfigJson(StringRef text) {
  const Rewritten rewritten = rewriteNonFinite(text);
  json root = json::parse(rewritten.marked, nullptr, /*allow_exceptions=*/false,
                          /*ignore_comments=*/true);
  if (root.is_discarded()) {
    throw Refusal(
        "is not GGUF, and is " +
        jsonSyntaxProblem(rewritten.sameSize, /*allowComments=*/true).value_or("not JSON"));
  }
  if (!root.is_object()) throw Refusal("is JSON, but not an object as a config.json is");
  checkNesting(root, 1);
  return root;
}

}  // namespace kvx::importer

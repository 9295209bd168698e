// Says where a text stops being JSON, and which slip is the likely cause.
#pragma once

#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace kvx {

// Counts from 1.
inline std::size_t lineAt(std::string_view text, std::size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

namespace json_syntax {

inline constexpr std::string_view kSpaces = " \t\r\n";
inline constexpr std::string_view kWordEnds = " \t\r\n{}[]:,\"";
inline constexpr std::size_t kMaxQuotedBytes = 40;

// Builds nothing, and keeps the parser's complaint.
struct FirstError : nlohmann::json::json_sax_t {
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return true; }
  bool key(string_t& /*name*/) override { return true; }
  bool end_object() override { return true; }
  bool start_array(std::size_t /*size*/) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(std::size_t bytesRead, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    offset = bytesRead - 1;
    // The last token is the user's text, which may be of any length and hold any bytes.
    const std::string_view whole = error.what();
    complaint = whole.substr(0, whole.find("; last read"));
    if (const std::size_t dash = complaint.find(" - "); dash != std::string::npos) {
      complaint.erase(0, dash + 3);  // after "syntax error while parsing ..."
    }
    return false;
  }

  [[nodiscard]] bool says(std::string_view words) const {
    return complaint.find(words) != std::string::npos;
  }

  std::size_t offset = 0;  // of the last byte read
  std::string complaint;
};

inline std::string_view wordAt(std::string_view text, std::size_t offset) {
  if (kWordEnds.find(text[offset]) != std::string_view::npos) return text.substr(offset, 1);
  const std::size_t begin = text.find_last_of(kWordEnds, offset) + 1;
  return text.substr(begin, text.find_first_of(kWordEnds, offset) - begin);
}

inline bool isDigit(char byte) { return byte >= '0' && byte <= '9'; }

// Of a word outside any string.
inline std::string whyNoValue(std::string_view word) {
  if (word.starts_with('\'')) return "JSON's strings and keys take double quotes";
  if (word.starts_with("//") || word.starts_with("/*") || word.starts_with('#')) {
    return "JSON has no comments";
  }
  if (std::ranges::any_of(word, [](unsigned char byte) { return byte < ' ' || byte > '~'; })) {
    return "a character that JSON has only inside strings, such as a curly quote";
  }
  const std::string quoted = "'" + std::string(word.substr(0, kMaxQuotedBytes)) + "'";
  if (word.ends_with("Infinity") || word == "NaN") return quoted + " is not a number in JSON";
  if (word == "True" || word == "False" || word == "None") {
    return quoted + " is Python's; JSON has true, false and null";
  }
  if (isDigit(word[0]) || word.find_first_of("+-.") == 0) {
    return quoted + " is not a number in JSON, which writes them as 50, 0.25 or 1e-3";
  }
  return quoted + " is no JSON value; strings and keys take double quotes";
}

inline std::string causeOf(std::string_view text, std::string_view word, const FirstError& error) {
  if (error.says("control character U+000A") || error.says("control character U+000D")) {
    return "a string has no closing quote on its line";
  }
  if (error.says("invalid string")) return error.complaint;
  if (error.says("number overflow")) return "a number is too large";
  if (error.says("invalid ")) return whyNoValue(word);

  std::string_view before = text.substr(0, word.data() - text.data());
  const bool followsComma = before.size() > 1 && before.back() == ',';
  if (isDigit(word[0]) && followsComma && isDigit(before[before.size() - 2])) {
    return "a number has a comma; write decimals with a point, and no separator of thousands";
  }
  if (word.size() > 1 && word[0] == '0' && isDigit(word[1])) return whyNoValue(word);
  before = before.substr(0, before.find_last_not_of(kSpaces) + 1);
  const bool closes = word == "}" || word == "]";
  if (closes && before.ends_with(',')) {
    return "JSON takes no comma before '" + std::string(word) + "'";
  }
  if (error.says("expected end of input")) return "more text follows the end of the JSON value";
  const bool endsMember = error.says("; expected '}'") || error.says("; expected ']'");
  if (endsMember && !closes && word != ":") return "a comma is missing before this value or key";
  return error.complaint;
}

}  // namespace json_syntax

// Nothing if the text is JSON. Otherwise such as "not JSON at line 3, column 9: CAUSE".
inline std::optional<std::string> jsonSyntaxProblem(std::string_view text,
                                                    bool allowComments = false) {
  using nlohmann::json;
  json_syntax::FirstError error;
  if (json::sax_parse(text, &error, json::input_format_t::json, /*strict=*/true, allowComments)) {
    return std::nullopt;
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return "not JSON in UTF-8: it was saved as UTF-16";
  }
  const std::size_t last = text.find_last_not_of(json_syntax::kSpaces);
  if (last == std::string_view::npos) return "empty, or truncated to nothing";
  // The parser takes a NUL, as in a run of zeros that a crash left, for the end.
  if (error.offset >= text.size() || text[error.offset] == '\0') {
    return "truncated at line " + std::to_string(lineAt(text, std::min(last, error.offset))) +
           ", where it ends with a bracket or a value unfinished";
  }
  // After a number or a word that stops short, the parser has also read what follows.
  std::size_t offset = error.offset;
  if (offset > 0 && (error.says("invalid number") || error.says("invalid literal")) &&
      json_syntax::kWordEnds.find(text[offset]) != std::string_view::npos) {
    --offset;
  }
  const std::string_view word = json_syntax::wordAt(text, offset);
  const std::string_view before = text.substr(0, word.data() - text.data());
  return "not JSON at line " + std::to_string(lineAt(text, before.size())) + ", column " +
         std::to_string(before.size() - before.rfind('\n')) + ": " +
         json_syntax::causeOf(text, word, error);
}

}  // namespace kvx

// A parsed JSON file of bounded cost, which can be destroyed when no memory is left.
#pragma once

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include "support/json_syntax.h"

namespace kvx {

inline constexpr std::size_t kMaxManifestBytes = std::size_t{16} << 20;

// Throws std::runtime_error, which does not name the file.
inline std::string readJsonText(const std::filesystem::path& path, std::size_t maxBytes) {
  std::error_code error;
  const std::uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error);
  if (bytes > maxBytes) {
    throw std::runtime_error("larger than " + std::to_string(maxBytes >> 20) + " MiB");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category());
  return {std::istreambuf_iterator<char>(file), {}};
}

// Calls `visit(offset, depth, isMember)` at each byte outside strings and spaces, and at each
// opening quote. `depth` counts the brackets open before it. A member is an element or a key, at
// its start.
template <typename Visit>
void scanJson(std::string_view text, Visit visit) {
  int depth = 0;
  bool quoted = false;
  char previous = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char next = text[i];
    if (quoted) {
      quoted = next != '"';
      i += next == '\\' ? 1 : 0;
      continue;
    }
    if (static_cast<unsigned char>(next) <= ' ') continue;
    quoted = next == '"';
    const bool closes = next == ']' || next == '}';
    visit(i, depth, !closes && (previous == '[' || previous == '{' || previous == ','));
    if (next == '[' || next == '{') ++depth;
    if (closes) --depth;
    previous = next;
  }
}

// Scans before parsing, since nlohmann's callback makes parsing an array quadratic.
inline void checkJsonLimits(std::string_view text) {
  constexpr int kMaxNesting = 16;
  constexpr std::size_t kMaxValues = 1'000'000;  // a tree takes up to 200 bytes for each
  std::size_t values = 1;
  scanJson(text, [&](std::size_t offset, int depth, bool isMember) {
    if (isMember && ++values > kMaxValues) {
      throw std::runtime_error("more than " + std::to_string(kMaxValues) + " values");
    }
    if ((text[offset] == '[' || text[offset] == '{') && depth == kMaxNesting) {
      throw std::runtime_error("nested more than " + std::to_string(kMaxNesting) +
                               " deep at line " + std::to_string(lineAt(text, offset)));
    }
  });
}

// nlohmann's destructor allocates unless the value is empty, and ends the process if it cannot.
inline void dismantle(nlohmann::json& value) noexcept {
  if (auto* list = value.get_ptr<nlohmann::json::array_t*>()) {
    for (nlohmann::json& element : *list) dismantle(element);
  } else if (auto* object = value.get_ptr<nlohmann::json::object_t*>()) {
    for (auto& [key, member] : *object) dismantle(member);
  }
  value.clear();
}

class JsonTree {
 public:
  // Throws std::runtime_error. Delegating makes the destructor run for a part of a tree too.
  explicit JsonTree(const std::string& text) : JsonTree(nullptr) {
    checkJsonLimits(text);
    if (const auto problem = jsonSyntaxProblem(text)) throw std::runtime_error(*problem);
    std::istringstream stream(text);
    stream >> root_;  // in place, where json::parse would own the tree if it failed
  }
  JsonTree(const JsonTree&) = delete;
  JsonTree& operator=(const JsonTree&) = delete;
  ~JsonTree() { dismantle(root_); }

  nlohmann::json& root() { return root_; }

 private:
  explicit JsonTree(std::nullptr_t /*empty*/) {}

  nlohmann::json root_;
};

}  // namespace kvx

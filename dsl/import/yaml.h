// YAML as people write it, within limits. Errors are importer::Refusal.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <yaml-cpp/yaml.h>

#include <cstddef>
#include <string>
#include <vector>

namespace kvx::importer {

inline constexpr std::size_t kMaxYamlBytes = 1 << 20;
inline constexpr std::size_t kMaxYamlDepth = 32;
// An alias counts as all that it stands for.
inline constexpr std::size_t kMaxYamlValues = 10000;

inline constexpr const char* kNoKeyAndValue =
    "expected 'key: value', with a space after the colon, or a comment that starts with #";

// One document, with no tags. `fileName` starts every message.
YAML::Node parseYaml(const std::string& text, llvm::StringRef fileName);

// "FILE:LINE:COLUMN".
std::string placeOf(const YAML::Mark& mark, llvm::StringRef fileName);

struct YamlEntry {
  YAML::Node key, value;
  bool isMerged = false;  // by `<<`
};

// A mapping's entries. Of those with one key, the last is the one that counts.
std::vector<YamlEntry> entriesOf(const YAML::Node& mapping);

}  // namespace kvx::importer

// A YAML file of sections and keys, held against a table of them: configuration/keys.yaml says what
// such a table holds. Errors are importer::Refusal, and name the key.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace kvx::importer {

struct Settings {
  // Both are by "SECTION.KEY", in the table's order.
  nlohmann::ordered_json values = nlohmann::ordered_json::object();
  nlohmann::ordered_json idle = nlohmann::ordered_json::object();  // why a key has no effect
  std::vector<std::string> warnings;
};

Settings readSettings(const std::string& text, llvm::StringRef fileName, llvm::StringRef table);

}  // namespace kvx::importer

// The importers proper, on bytes in memory. They throw a Refusal.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <cstddef>
#include <nlohmann/json_fwd.hpp>

#include "dsl/resolve/model.h"

namespace kvx::importer {

inline constexpr std::size_t kMaxConfigBytes = 16 << 20;
inline constexpr std::size_t kMaxGgufMetadataBytes = 256 << 20;
inline constexpr llvm::StringLiteral kGgufMagic = "GGUF";
inline constexpr char kStatedModelKey[] = "kvx_model";

// A Hugging Face config.json, or kvx's own description of a model.
Model readConfig(llvm::StringRef text);
// An object. A number that is not finite is an object with kNonFiniteKey, and its line.
nlohmann::json readConfigJson(llvm::StringRef text);
// `root` has kStatedModelKey.
Model readStatedModel(const nlohmann::json& root);

// `bytes` is the start of a file.
Model readGguf(llvm::StringRef bytes);
// Its keys and their values. Long texts are cut, and long lists, such as a vocabulary, left empty.
nlohmann::json readGgufMetadata(llvm::StringRef bytes);

}  // namespace kvx::importer

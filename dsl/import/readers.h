// The importers proper, on bytes in memory. They throw a Refusal.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "dsl/model.h"

namespace kvx::importer {

inline constexpr std::size_t kMaxConfigBytes = 16 << 20;
inline constexpr std::size_t kMaxGgufMetadataBytes = 256 << 20;
inline constexpr llvm::StringLiteral kGgufMagic = "GGUF";

Model readConfig(std::string text);
// `bytes` is the start of a file.
Model readGguf(llvm::StringRef bytes);
// Its keys and their values. Long texts are cut, and long lists, such as a vocabulary, left empty.
nlohmann::json readGgufMetadata(llvm::StringRef bytes);

}  // namespace kvx::importer

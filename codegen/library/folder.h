// Replaces a library's folder without losing anything that kvx-gen did not write.
#pragma once

#include <llvm/Support/Error.h>

#include <filesystem>
#include <map>
#include <string>
#include <utility>

namespace kvx {

// The manifest marks a folder as kvx-gen's, and its "files" are those that may be replaced.
inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kSpecName = "spec.mlir";
inline constexpr const char* kGeneratorName = "kvx-gen";
inline constexpr int kManifestVersion = 1;

// Each file's bytes, by its relative path.
using FolderContents = std::map<std::string, std::string>;

// A new hidden folder that is removed with this object.
class ScratchFolder {
 public:
  static llvm::Expected<ScratchFolder> create(const std::filesystem::path& parent);
  ScratchFolder(ScratchFolder&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void keep() { path_.clear(); }

 private:
  explicit ScratchFolder(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;
};

llvm::Error writeFiles(const std::filesystem::path& folder, const FolderContents& files);

// Succeeds if the folder is absent, empty or written by kvx-gen.
llvm::Error checkReplaceable(const std::filesystem::path& folder);

// Swaps the whole folder in one step. One that cannot move (the working directory, a mount point,
// or one on a file system with no such swap) has its files replaced one by one, each in one step.
llvm::Error replaceFolder(const std::filesystem::path& folder, const FolderContents& files);

}  // namespace kvx

#include "dsl/import/import.h"

#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>

#include <algorithm>
#include <cstdint>

#include "dsl/import/family.h"
#include "dsl/import/readers.h"
#include "dsl/text_file.h"

namespace kvx {
namespace {

// The file is mapped, so only the pages that the metadata lies in are read.
llvm::Expected<Model> importGguf(llvm::StringRef path) {
  std::uint64_t size = 0;
  if (const std::error_code error = llvm::sys::fs::file_size(path, size)) {
    return fileError(path, error.message());
  }
  const auto start = llvm::MemoryBuffer::getFileSlice(
      path, std::min<std::uint64_t>(size, importer::kMaxGgufMetadataBytes), 0);
  if (!start) return fileError(path, start.getError().message());
  return importer::readGguf((*start)->getBuffer());
}

llvm::Expected<Model> importConfig(llvm::StringRef path) {
  llvm::Expected<std::string> text = readTextFile(path, importer::kMaxConfigBytes);
  if (!text) return text.takeError();
  return importer::readConfig(*text);
}

// Download caches keep files under their hashes. A pipe cannot be looked into and read again.
bool isGguf(llvm::StringRef path) {
  if (path.ends_with_insensitive(".gguf")) return true;
  if (!llvm::sys::fs::is_regular_file(path)) return false;
  const auto magic = llvm::MemoryBuffer::getFileSlice(path, importer::kGgufMagic.size(), 0);
  return magic && (*magic)->getBuffer() == importer::kGgufMagic;
}

}  // namespace

llvm::Expected<Model> importModel(llvm::StringRef path) {
  const std::string file =
      llvm::sys::fs::is_directory(path) ? path.rtrim('/').str() + "/config.json" : path.str();
  try {
    llvm::Expected<Model> model = isGguf(file) ? importGguf(file) : importConfig(file);
    if (!model) return model;
    if (!model->hasCache()) throw importer::noCache();
    model->source = file;
    return model;
  } catch (const importer::Refusal& refusal) {
    return fileError(file, refusal.what());
  }
}

}  // namespace kvx

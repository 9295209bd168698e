// The data files under dsl/presets/ and dsl/import/, which the build embeds.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>

namespace kvx {

struct ShippedFile {
  llvm::StringRef name;  // the file's, without its extension
  llvm::StringRef text;
};

// Sorted by name.
llvm::ArrayRef<ShippedFile> shippedPresets();
llvm::ArrayRef<ShippedFile> shippedFormats();
llvm::ArrayRef<ShippedFile> shippedPolicies();
llvm::ArrayRef<ShippedFile> shippedConfiguration();
llvm::ArrayRef<ShippedFile> shippedFamilies();  // one file

// Null if there is none.
inline const ShippedFile* findShipped(llvm::ArrayRef<ShippedFile> files, llvm::StringRef name) {
  const ShippedFile* found = std::ranges::find(files, name, &ShippedFile::name);
  return found == files.end() ? nullptr : found;
}

}  // namespace kvx

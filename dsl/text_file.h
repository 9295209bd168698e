// Reads the text files that users give: specs, configs and lane IR.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/ADT/Twine.h>
#include <llvm/Support/Error.h>

#include <cstddef>
#include <string>

namespace kvx {

// "PATH: MESSAGE".
inline llvm::Error fileError(llvm::StringRef path, const llvm::Twine& message) {
  return llvm::createStringError(path + ": " + message);
}

// The text as UTF-8, without a byte order mark. Reads no more than it takes to refuse a long file.
llvm::Expected<std::string> readTextFile(llvm::StringRef path, std::size_t maxBytes);

// MLIR's parser recurses without a limit, and aliases and affine expressions would let it do so
// with no brackets to count. Neither specs nor lane IR have a use for them.
llvm::Error checkMlirNesting(llvm::StringRef text, llvm::StringRef fileName, int maxDepth);

// Reads MLIR of any dialect, within limits of size and nesting that lane IR meets.
llvm::Expected<std::string> readMlirFile(llvm::StringRef path);

}  // namespace kvx

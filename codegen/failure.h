// An error value with a formatted message.
#pragma once

#include <llvm/Support/Error.h>
#include <llvm/Support/FormatVariadic.h>

#include <utility>

namespace kvx {

template <typename... Arguments>
llvm::Error failure(const char* format, Arguments&&... arguments) {
  return llvm::createStringError(
      llvm::formatv(format, std::forward<Arguments>(arguments)...).str());
}

}  // namespace kvx

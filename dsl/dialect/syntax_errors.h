// MLIR's parser says what it expected next. These messages say which slip a spec has.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <mlir/IR/Diagnostics.h>

#include <string>

namespace kvx {

// The message for an error in parsing `text`, without its place.
std::string explainSyntaxError(const mlir::Diagnostic& error, llvm::StringRef text);

}  // namespace kvx

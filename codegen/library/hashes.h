// The names by which a tuning database knows a kernel.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <string>

#include "dsl/resolve/spec.h"

namespace kvx {

// 16 hexadecimal digits.
std::string hashBytes(llvm::StringRef bytes);

// The same for layers that differ only in names, exact first tokens and run-time arguments. Tuning
// databases store it, so it must stay the same in later versions too.
std::string hashShape(const LayerSpec& layer);

}  // namespace kvx

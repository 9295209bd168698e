// Lane IR to SPIR-V for Vulkan 1.2.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/Error.h>
#include <mlir/IR/BuiltinOps.h>

#include <cstdint>
#include <string>
#include <vector>

#include "codegen/targets/target.h"

namespace kvx {

struct SpirvImage {
  std::string binary, assembly;
};

// The module as MLIR serializes it. The lane IR is left as it was.
llvm::Expected<std::vector<uint32_t>> translateToSpirv(mlir::ModuleOp module, const Target& target);

// Optimizes and validates. May be called from several threads.
llvm::Expected<SpirvImage> finishSpirv(llvm::ArrayRef<uint32_t> words);

}  // namespace kvx

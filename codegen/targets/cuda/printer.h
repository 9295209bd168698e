// Lane IR to CUDA C++ over kvx_prelude.cuh.
#pragma once

#include <llvm/Support/Error.h>
#include <mlir/IR/BuiltinOps.h>

#include <string>

namespace kvx {

// The text depends on the IR's structure alone, never on its names or locations.
llvm::Expected<std::string> printCuda(mlir::ModuleOp module);

}  // namespace kvx

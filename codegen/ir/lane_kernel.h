// What both targets need to know of a module of lane IR.
#pragma once

#include <llvm/Support/Error.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/Diagnostics.h>

#include <string>

namespace kvx {

struct LaneKernel {
  mlir::gpu::GPUFuncOp function;
  int threads = 0;
  int sharedBytes = 0;
  int blocksPerUnit = 1;
};

// The module's one kernel, which must have a plain name, scalar arguments and a thread count.
llvm::Expected<LaneKernel> findKernel(mlir::ModuleOp module);

// While it lives, keeps the context's first error instead of printing it.
class FirstError {
 public:
  explicit FirstError(mlir::MLIRContext* context);
  [[nodiscard]] llvm::Error take() const { return llvm::createStringError(message_); }

 private:
  std::string message_;
  mlir::ScopedDiagnosticHandler handler_;
};

}  // namespace kvx

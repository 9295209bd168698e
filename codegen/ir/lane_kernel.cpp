#include "codegen/ir/lane_kernel.h"

#include <llvm/ADT/StringExtras.h>

#include "codegen/failure.h"
#include "codegen/ir/lane.h"

namespace kvx {

llvm::Expected<LaneKernel> findKernel(mlir::ModuleOp module) {
  llvm::SmallVector<mlir::gpu::GPUFuncOp> functions;
  for (auto gpuModule : module.getOps<mlir::gpu::GPUModuleOp>()) {
    llvm::append_range(functions, gpuModule.getOps<mlir::gpu::GPUFuncOp>());
  }
  if (functions.size() != 1) {
    return failure("lane IR holds one gpu.func, but this has {0}", functions.size());
  }
  mlir::gpu::GPUFuncOp function = functions.front();
  const llvm::StringRef name = function.getName();
  if (name.empty() || llvm::isDigit(name.front()) ||
      !llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; })) {
    return failure("the kernel's name '{0}' is not a C identifier", name);
  }
  const auto isScalar = [](mlir::Type type) {
    return type.isInteger(32) || type.isInteger(64) || type.isF32();
  };
  if (!function.getBody().hasOneBlock() ||
      !llvm::all_of(function.getBody().getArgumentTypes(), isScalar)) {
    return failure("kernel '{0}' must be one block with i32, i64 and f32 arguments", name);
  }
  const auto attribute = [&](llvm::StringRef key, int absent) {
    const auto value = function->getAttrOfType<mlir::IntegerAttr>(key);
    return value ? static_cast<int>(value.getValue().getSExtValue()) : absent;
  };
  const LaneKernel kernel{function, attribute(lane::kThreads, 0), attribute(lane::kSharedBytes, 0),
                          attribute(lane::kBlocksPerUnit, 1)};
  if (kernel.threads <= 0) return failure("kernel '{0}' lacks {1}", name, lane::kThreads);
  return kernel;
}

FirstError::FirstError(mlir::MLIRContext* context)
    : handler_(context, [this](mlir::Diagnostic& diagnostic) {
        if (!message_.empty() || diagnostic.getSeverity() != mlir::DiagnosticSeverity::Error) {
          return;
        }
        if (auto at = diagnostic.getLocation()->findInstanceOf<mlir::FileLineColLoc>()) {
          message_ = llvm::formatv("{0}:{1}:{2}: ", at.getFilename().getValue(), at.getLine(),
                                   at.getColumn());
        }
        message_ += diagnostic.str();
      }) {}

}  // namespace kvx

// --emit: one stage of each kernel, as text.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/Error.h>

#include <optional>
#include <string>

#include "codegen/library/kernel_list.h"

namespace kvx::gen {

// The backend that "cuda", "ptx" or "spirv" belongs to.
std::optional<Backend> backendOfStage(llvm::StringRef stage);

// `stage` is "ir", "cuda", "ptx" or "spirv".
llvm::Expected<std::string> emitKernels(mlir::MLIRContext& context, const CacheSpec& cache,
                                        llvm::ArrayRef<KernelRequest> requests,
                                        llvm::StringRef stage);

// The same for a file of lane IR, such as the stage "ir" prints. `target` matters only to "ptx".
llvm::Expected<std::string> emitLaneIrFile(mlir::MLIRContext& context, llvm::StringRef path,
                                           const Target& target, llvm::StringRef stage);

// Every candidate of every class and target once, a line each.
std::string emitSchedules(const CacheSpec& cache, llvm::ArrayRef<Target> targets, Role kernel);

}  // namespace kvx::gen

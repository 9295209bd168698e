// From a list of kernels to their machine code.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <vector>

#include "codegen/library/kernel_list.h"
#include "codegen/targets/cuda/nvrtc.h"

namespace kvx {

// One kernel at every stage.
struct Image {
  std::string name;  // of the first request that it serves
  Backend backend = Backend::Cuda;
  std::string entry;
  int threads = 0, sharedBytes = 0, blocksPerUnit = 0;
  std::string laneIr;
  std::string source;  // CUDA C++, or SPIR-V assembly
  std::string ptx;
  std::string binary;  // a cubin, or SPIR-V
  std::string content;
  std::optional<Resources> resources;

  // Whether a later GPU's driver could compile it.
  [[nodiscard]] bool hasPortablePtx() const;
  [[nodiscard]] int localBytes() const { return resources ? resources->localBytes : 0; }
  [[nodiscard]] std::string sourceFile() const {
    return name + (backend == Backend::Cuda ? ".cu" : ".spvasm");
  }
};

struct CompiledKernel {
  KernelRequest request;
  size_t image = 0;
};

// Compiled, and left out because it spills.
struct RejectedKernel {
  KernelRequest request;
  int localBytes = 0;
};

struct CompiledKernels {
  std::vector<Image> images;  // requests with the same target and lane IR share one
  std::vector<CompiledKernel> kernels;
  std::vector<RejectedKernel> rejected;
};

std::string printLaneIr(mlir::ModuleOp module);

// Compiles on every core. A kernel that spills gives way to its first fallback that does not; an
// essential one with no such fallback gives way to the one that spills least. `progress` is told
// how many requests are done, on the caller's thread.
llvm::Expected<CompiledKernels> compileKernels(mlir::MLIRContext& context, const CacheSpec& cache,
                                               llvm::ArrayRef<KernelRequest> requests,
                                               llvm::function_ref<void(size_t)> progress);

}  // namespace kvx

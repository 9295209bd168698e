#include "codegen/library/compile.h"

#include <llvm/Support/ThreadPool.h>

#include <map>

#include "codegen/cuda/printer.h"
#include "codegen/failure.h"
#include "codegen/lane_kernel.h"
#include "codegen/library/hashes.h"
#include "codegen/spirv/spirv.h"

namespace kvx {
namespace {

// The part of a compile that needs no MLIR, and so may run on any thread.
using Job = std::function<llvm::Error()>;

llvm::Expected<Job> prepareCuda(mlir::ModuleOp module, const Target& target, Image& image) {
  if (llvm::Error error = printCuda(module).moveInto(image.source)) return error;
  image.content = hashBytes(image.source);
  return [&image, target]() -> llvm::Error {
    auto compiled = compileCuda(image.source, target.name);
    if (!compiled) return compiled.takeError();
    image.ptx = std::move(compiled->ptx);
    image.binary = std::move(compiled->cubin);
    image.resources = compiled->resources;
    return llvm::Error::success();
  };
}

llvm::Expected<Job> prepareSpirv(mlir::ModuleOp module, Image& image) {
  auto words = translateToSpirv(module);
  if (!words) return words.takeError();
  return [&image, words = std::move(*words)]() -> llvm::Error {
    auto finished = finishSpirv(words);
    if (!finished) return failure("{0}: {1}", image.name, llvm::toString(finished.takeError()));
    image.source = std::move(finished->assembly);
    image.binary = std::move(finished->binary);
    image.content = hashBytes(image.binary);
    return llvm::Error::success();
  };
}

llvm::Expected<Job> prepare(mlir::ModuleOp module, const KernelRequest& request, Image& image) {
  auto kernel = findKernel(module);
  if (!kernel) return kernel.takeError();
  image.name = request.name();
  image.backend = request.target.backend;
  image.entry = kernel->function.getName();
  image.threads = kernel->threads;
  image.sharedBytes = kernel->sharedBytes;
  image.blocksPerUnit = kernel->blocksPerUnit;
  return image.backend == Backend::Cuda ? prepareCuda(module, request.target, image)
                                        : prepareSpirv(module, image);
}

}  // namespace

std::string printLaneIr(mlir::ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream out(text);
  module.print(out, mlir::OpPrintingFlags().useLocalScope());
  return llvm::StringRef(text).rtrim().str() + "\n";
}

llvm::Expected<CompiledKernels> compileKernels(mlir::MLIRContext& context, const CacheSpec& cache,
                                               llvm::ArrayRef<KernelRequest> requests,
                                               llvm::function_ref<void(size_t)> progress) {
  CompiledKernels compiled;
  std::map<std::pair<std::string, std::string>, size_t> imageOfCode;
  std::vector<std::shared_future<std::string>> complaints;
  // Declared last: it waits for its jobs, which write to the images, on every way out.
  llvm::DefaultThreadPool pool;
  for (const KernelRequest& request : requests) {
    const KernelModule module = buildKernel(context, cache, request);
    std::string laneIr = printLaneIr(*module);
    const auto [known, isNew] =
        imageOfCode.try_emplace({request.target.name, laneIr}, compiled.images.size());
    compiled.kernels.push_back({request, known->second});
    if (!isNew) continue;
    Image& image = compiled.images.emplace_back();
    image.laneIr = std::move(laneIr);
    auto job = prepare(*module, request, image);
    if (!job) return failure("{0}: {1}", request.name(), llvm::toString(job.takeError()));
    complaints.push_back(pool.async([run = std::move(*job)] { return llvm::toString(run()); }));
  }
  for (const auto [done, kernel] : llvm::enumerate(compiled.kernels)) {
    progress(done);
    const std::string& complaint = complaints[kernel.image].get();
    if (!complaint.empty()) return llvm::createStringError(complaint);
  }
  return compiled;
}

}  // namespace kvx

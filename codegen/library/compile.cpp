#include "codegen/library/compile.h"

#include <llvm/Support/ThreadPool.h>

#include <algorithm>
#include <deque>
#include <map>
#include <queue>
#include <set>

#include "codegen/failure.h"
#include "codegen/ir/lane_kernel.h"
#include "codegen/library/hashes.h"
#include "codegen/targets/cuda/printer.h"
#include "codegen/targets/cuda/warpgroup.h"
#include "codegen/targets/spirv/spirv.h"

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

llvm::Expected<Job> prepareSpirv(mlir::ModuleOp module, const Target& target, Image& image) {
  auto words = translateToSpirv(module, target);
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
  if (request.target.backend == Backend::Vulkan &&
      kernel->sharedBytes > request.target.sharedPerBlock) {
    return failure("kernel {0} needs {1} bytes of shared memory, and the device has {2}",
                   request.name(), kernel->sharedBytes, request.target.sharedPerBlock);
  }
  image.name = request.name();
  image.backend = request.target.backend;
  image.entry = kernel->function.getName();
  image.threads = kernel->threads;
  image.sharedBytes = kernel->sharedBytes;
  image.blocksPerUnit = kernel->blocksPerUnit;
  return image.backend == Backend::Cuda ? prepareCuda(module, request.target, image)
                                        : prepareSpirv(module, request.target, image);
}

// Compiles in the background, and the same code only once.
class ImagePool {
 public:
  ImagePool(mlir::MLIRContext& context, const CacheSpec& cache)
      : context_(context), cache_(cache) {}

  llvm::Expected<CompiledKernel> start(const KernelRequest& request) {
    const std::string recipe = recipeOf(cache_, request);
    if (const auto built = imageOfRecipe_.find(recipe); built != imageOfRecipe_.end()) {
      return CompiledKernel{request, built->second};
    }
    const KernelModule module = buildKernel(context_, cache_, request);
    std::string laneIr = printLaneIr(*module);
    const auto [known, isNew] =
        imageOfCode_.try_emplace({request.target.name, laneIr}, images_.size());
    if (isNew) {
      Image& image = images_.emplace_back();
      image.laneIr = std::move(laneIr);
      auto job = prepare(*module, request, image);
      if (!job) return failure("{0}: {1}", request.name(), llvm::toString(job.takeError()));
      complaints_.push_back(
          threads_.async([run = std::move(*job)] { return llvm::toString(run()); }));
    }
    imageOfRecipe_[recipe] = known->second;
    return CompiledKernel{request, known->second};
  }

  llvm::Error wait(const CompiledKernel& kernel) {
    const std::string& complaint = complaints_[kernel.image].get();
    return complaint.empty() ? llvm::Error::success() : llvm::createStringError(complaint);
  }

  // Only after `wait`.
  [[nodiscard]] const Image& operator[](const CompiledKernel& kernel) const {
    return images_[kernel.image];
  }

 private:
  mlir::MLIRContext& context_;
  const CacheSpec& cache_;
  std::map<std::pair<std::string, std::string>, size_t> imageOfCode_;
  std::map<std::string, size_t> imageOfRecipe_;
  std::deque<Image> images_;
  std::vector<std::shared_future<std::string>> complaints_;
  // Declared last: it waits for its jobs, which write to the images, on every way out.
  llvm::DefaultThreadPool threads_;
};

// What was compiled for one request: itself, then its fallbacks.
using Attempts = std::vector<CompiledKernel>;

CompiledKernels keepBest(const ImagePool& pool, llvm::ArrayRef<Attempts> attemptsOfRequest) {
  CompiledKernels compiled;
  std::map<size_t, size_t> renumbered;
  std::set<std::string> kept;
  const auto localBytes = [&](const CompiledKernel& kernel) { return pool[kernel].localBytes(); };
  for (const Attempts& attempts : attemptsOfRequest) {
    const auto spills = [&](const CompiledKernel& kernel) {
      return kernel.request.spillsTooMuch(localBytes(kernel));
    };
    const CompiledKernel& best = spills(attempts.back())
                                     ? *std::ranges::min_element(attempts, {}, localBytes)
                                     : attempts.back();
    for (const CompiledKernel& kernel : attempts) {
      if (&kernel != &best || (spills(kernel) && !kernel.request.essential)) {
        compiled.rejected.push_back({kernel.request, localBytes(kernel)});
      } else if (kept.insert(kernel.request.name()).second) {
        const auto [image, isNew] = renumbered.try_emplace(kernel.image, compiled.images.size());
        if (isNew) compiled.images.emplace_back(pool[kernel]).name = kernel.request.name();
        compiled.kernels.push_back({kernel.request, image->second});
      }
    }
  }
  return compiled;
}

}  // namespace

bool Image::hasPortablePtx() const { return !ptx.empty() && !cuda::usesWarpgroups(source); }

std::string printLaneIr(mlir::ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream out(text);
  module.print(out, mlir::OpPrintingFlags().useLocalScope());
  return llvm::StringRef(text).rtrim().str() + "\n";
}

llvm::Expected<CompiledKernels> compileKernels(mlir::MLIRContext& context, const CacheSpec& cache,
                                               llvm::ArrayRef<KernelRequest> requests,
                                               llvm::function_ref<void(size_t)> progress) {
  ImagePool pool(context, cache);
  std::vector<Attempts> attempts(requests.size());
  std::queue<size_t> unsettled;
  const auto attempt = [&](size_t index, const KernelRequest& request) {
    unsettled.push(index);
    return pool.start(request).moveInto(attempts[index].emplace_back());
  };
  for (const auto [index, request] : llvm::enumerate(requests)) {
    if (llvm::Error error = attempt(index, request)) return error;
  }
  for (; !unsettled.empty(); unsettled.pop()) {
    progress(requests.size() - unsettled.size());
    const size_t index = unsettled.front();
    const CompiledKernel& latest = attempts[index].back();
    if (llvm::Error error = pool.wait(latest)) return error;
    const Image& image = pool[latest];
    if (!latest.request.spillsTooMuch(image.localBytes())) continue;
    if (const auto next = fallbackOf(latest.request, image.threads, image.blocksPerUnit)) {
      if (llvm::Error error = attempt(index, *next)) return error;
    }
  }
  return keepBest(pool, attempts);
}

}  // namespace kvx

#include "codegen/targets/target.h"

#include <array>

#include "abi/vulkan/paths.h"

namespace kvx {
namespace {

constexpr int kKiB = 1024;

// Both CUDA and Vulkan's matrix path run on NVIDIA's GPUs.
Target nvidiaTarget(std::string name, Backend backend, int sharedKiB) {
  return {.name = std::move(name),
          .backend = backend,
          .subgroupSize = kLanes,
          .hasShuffles = true,
          .hasMemoryModel = true,
          .widensHalves = true,
          .hasIeeeArithmetic = true,
          .unrolls = true,
          .sharedPerBlock = sharedKiB * kKiB};
}

Target cudaTarget(int capability, PageCopy pageCopy, int sharedKiBPerUnit) {
  constexpr vulkan::MatrixShape kMma{16, 8, 16, vulkan::LaneMapping{{0, 1, 2, 3}, {0, 1, 2, 3}}};
  Target target =
      nvidiaTarget("sm_" + std::to_string(capability), Backend::Cuda, sharedKiBPerUnit - 1);
  target.f16Matrix = target.bf16Matrix = kMma;
  target.hasWarpgroups = capability == 90;
  target.hasByteInstructions = true;
  target.widensE4M3 = capability >= 89;
  target.pageCopy = pageCopy;
  target.keepsBlocksRunning = true;
  target.sharedPerUnit = sharedKiBPerUnit * kKiB;
  return target;
}

Target vulkanTarget(vulkan::Path path) {
  if (path == vulkan::Path::Matrix) {
    Target target = nvidiaTarget(std::string(targetOf(path)), Backend::Vulkan, 48);
    target.f16Matrix = vulkan::kFloat16Matrix;
    target.bf16Matrix = vulkan::kBFloat16Matrix;
    return target;
  }
  // Vulkan promises only 16 KiB of shared memory, but desktop drivers and lavapipe all give 32.
  return {.name = std::string(targetOf(path)),
          .backend = Backend::Vulkan,
          .widensHalves = path == vulkan::Path::Packed,
          .sharedPerBlock = 32 * kKiB};
}

}  // namespace

llvm::Expected<Target> findTarget(llvm::StringRef name) {
  using vulkan::Path;
  // Shared memory is from the CUDA programming guide's table of compute capabilities.
  const auto targets = std::to_array<Target>({
      cudaTarget(80, PageCopy::Async, 164),
      cudaTarget(86, PageCopy::Async, 100),
      cudaTarget(87, PageCopy::Async, 164),
      cudaTarget(89, PageCopy::Async, 100),
      cudaTarget(90, PageCopy::Bulk, 228),
      cudaTarget(100, PageCopy::Bulk, 228),
      cudaTarget(103, PageCopy::Bulk, 228),
      cudaTarget(110, PageCopy::Bulk, 228),
      cudaTarget(120, PageCopy::Async, 100),
      cudaTarget(121, PageCopy::Async, 100),
      vulkanTarget(Path::Portable),
      vulkanTarget(Path::Packed),
      vulkanTarget(Path::Matrix),
  });
  std::string names;
  for (const Target& target : targets) {
    if (target.name == name) return target;
    names += target.name + ", ";
  }
  return llvm::createStringError("unknown target '" + name + "'; the targets are " + names +
                                 "and vulkan for all of Vulkan's");
}

std::vector<std::string> expandTargetName(llvm::StringRef name) {
  if (name != "vulkan") return {name.str()};
  std::vector<std::string> names;
  names.reserve(vulkan::kPaths.size());
  for (const auto path : vulkan::kPaths) names.emplace_back(targetOf(path));
  return names;
}

}  // namespace kvx

#include "codegen/targets/target.h"

#include <array>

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
  target.hasBlockVote = target.hasByteInstructions = target.hasBf16Arithmetic = true;
  target.widensE4M3 = capability >= 89;
  target.pageCopy = pageCopy;
  target.keepsBlocksRunning = target.discardsLines = true;
  target.sharedPerUnit = sharedKiBPerUnit * kKiB;
  return target;
}

Target vulkanTarget(const vulkan::PathTarget& of) {
  using vulkan::Path;
  if (of.path == Path::Matrix) {
    Target target = nvidiaTarget(of.name(), Backend::Vulkan, 48);
    target.f16Matrix = vulkan::kFloat16Matrix;
    target.bf16Matrix = vulkan::kBFloat16Matrix;
    target.sparesShared = true;
    return target;
  }
  const bool isCooperative = of.path == Path::Cooperative;
  // Vulkan promises only 16 KiB of shared memory, but desktop drivers and lavapipe all give 32.
  return {.name = of.name(),
          .backend = Backend::Vulkan,
          .subgroupSize = static_cast<int>(of.lanes),
          .hasShuffles = of.lanes == kLanes,
          .opaqueMatrix = isCooperative ? std::optional(of.shape) : std::nullopt,
          .hasMemoryModel = isCooperative,
          .widensHalves = of.path != Path::Portable,
          .unrolls = of.lanes == kLanes,
          .sharedPerBlock = 32 * kKiB,
          .sparesShared = true};
}

}  // namespace

llvm::Expected<Target> findTarget(llvm::StringRef name) {
  if (const auto path = vulkan::PathTarget::named(name)) return vulkanTarget(*path);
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
  });
  std::string names;
  for (const Target& target : targets) {
    if (target.name == name) return target;
    names += target.name + ", ";
  }
  for (const std::string& each : expandTargetName("vulkan")) names += each + ", ";
  return llvm::createStringError("unknown target '" + name + "'; the targets are " + names +
                                 "and vulkan for all of Vulkan's");
}

std::vector<std::string> expandTargetName(llvm::StringRef name) {
  using vulkan::Path;
  if (name != "vulkan" && name != "vulkan-cooperative") return {name.str()};
  const auto usual = std::to_array<vulkan::PathTarget>({Path::Portable,
                                                        Path::Packed,
                                                        Path::Subgroup,
                                                        {Path::Cooperative, {16, 16, 16}, 32},
                                                        {Path::Cooperative, {8, 16, 16}, 16},
                                                        {Path::Cooperative, {8, 8, 16}, 8},
                                                        Path::Matrix});
  std::vector<std::string> names;
  for (const vulkan::PathTarget& target : usual) {
    if (target.name().starts_with(name)) names.push_back(target.name());
  }
  return names;
}

}  // namespace kvx

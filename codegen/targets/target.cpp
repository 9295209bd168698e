#include "codegen/targets/target.h"

#include <array>

#include "abi/vulkan/paths.h"

namespace kvx {
namespace {

constexpr int kKiB = 1024;

// Vulkan promises only 16 KiB of shared memory, but desktop drivers and lavapipe all give 32.
Target vulkanTarget(runtime::vulkan::Path path, Multiply multiply, int sharedPerBlock = 32 * kKiB) {
  Target target{std::string(targetOf(path)), Backend::Vulkan, multiply, PageCopy::None,
                sharedPerBlock};
  if (target.tensorCores()) {
    target.f16Matrix = runtime::vulkan::kFloat16Matrix;
    target.bf16Matrix = runtime::vulkan::kBFloat16Matrix;
  }
  return target;
}

}  // namespace

llvm::Expected<Target> findTarget(llvm::StringRef name) {
  using runtime::vulkan::Path;
  // Shared memory is from the CUDA programming guide's table of compute capabilities.
  const auto targets = std::to_array<Target>({
      {"sm_80", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 163 * kKiB, 164 * kKiB},
      {"sm_86", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"sm_87", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 163 * kKiB, 164 * kKiB},
      {"sm_89", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"sm_90", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_100", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_103", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_110", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_120", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"sm_121", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      vulkanTarget(Path::Portable, Multiply::Floats),
      vulkanTarget(Path::Packed, Multiply::PackedHalves),
      vulkanTarget(Path::Matrix, Multiply::Matrices, 48 * kKiB),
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
  names.reserve(runtime::vulkan::kPaths.size());
  for (const auto path : runtime::vulkan::kPaths) names.emplace_back(targetOf(path));
  return names;
}

}  // namespace kvx

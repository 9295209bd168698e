// What a Vulkan device can do, as plain data, and which paths follow from that. The compiler uses
// it too, for devices that are only described.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "abi/vulkan/paths.h"

// Vulkan's own names, and after them kvx's for what takes several of its queries.
#define KVX_VULKAN_FEATURES(X)             \
  X(shaderInt64)                           \
  X(shaderInt16)                           \
  X(storageBuffer16BitAccess)              \
  X(bufferDeviceAddress)                   \
  X(timelineSemaphore)                     \
  X(shaderSignedZeroInfNanPreserveFloat32) \
  X(subgroupSizeControl)                   \
  X(computeFullSubgroups)                  \
  X(shaderFloat16)                         \
  X(cooperativeMatrix)                     \
  X(vulkanMemoryModel)                     \
  X(vulkanMemoryModelDeviceScope)          \
  X(shaderBFloat16Type)                    \
  X(shaderBFloat16CooperativeMatrix)       \
  X(subgroupShuffleVoteBallot)             \
  X(matrix16x8x16Float16)                  \
  X(matrix16x16x16BFloat16)                \
  X(unifiedMemory)

namespace kvx::vulkan {

#define KVX_VULKAN_ENUMERATOR(name) name,
#define KVX_VULKAN_NAME(name) #name,
// NOLINTNEXTLINE(readability-identifier-naming): spelled as Vulkan spells them
enum class Feature : std::uint8_t { KVX_VULKAN_FEATURES(KVX_VULKAN_ENUMERATOR) };
inline constexpr std::array kFeatureNames{KVX_VULKAN_FEATURES(KVX_VULKAN_NAME)};
#undef KVX_VULKAN_ENUMERATOR
#undef KVX_VULKAN_NAME

constexpr const char* nameOf(Feature feature) {
  return kFeatureNames.at(static_cast<std::size_t>(feature));
}

class Features {
 public:
  static Features all() { return Features().invert(); }

  [[nodiscard]] bool has(Feature feature) const { return bits_[static_cast<std::size_t>(feature)]; }
  void set(Feature feature, bool has = true) { bits_[static_cast<std::size_t>(feature)] = has; }
  void keepOnly(Features others) { bits_ &= others.bits_; }

 private:
  Features& invert() {
    bits_.flip();
    return *this;
  }

  std::bitset<kFeatureNames.size()> bits_;
};

inline constexpr std::uint64_t kUnlimited = UINT64_MAX;

// The default values rule nothing out.
struct Capabilities {
  std::string name;
  Features features = Features::all();
  // A mask of the subgroup sizes, all powers of two, that kernels can run with.
  std::uint32_t subgroupSizes = UINT32_MAX;
  // Which of kTileShapes the device lists.
  std::bitset<kTileShapes.size()> tileShapes = std::bitset<kTileShapes.size()>().set();
  bool isCpu = false;

  std::uint64_t maxMemoryAllocationSize = kUnlimited;
  std::uint64_t maxMemoryAllocationCount = kUnlimited;
  std::uint64_t maxBufferSize = kUnlimited;
  std::uint64_t maxStorageBufferRange = kUnlimited;
  std::uint64_t maxComputeSharedMemorySize = kUnlimited;
  std::uint64_t maxComputeWorkGroupInvocations = kUnlimited;
  std::uint64_t maxComputeWorkGroupCount = kUnlimited;
  std::uint64_t memorySize = kUnlimited;
  // An allocation this large fails, although no limit says so.
  std::uint64_t refusedAllocationSize = kUnlimited;
  // Multiplications that one submit should stay under.
  std::uint64_t maxSubmitWork = kUnlimited;
  // A device that finishes no submit for this long counts as lost.
  std::uint64_t maxSubmitSeconds = kUnlimited;

  // Supported, but not enabled by the engine that made the device.
  Features disabled;
  // What the kernels of self_check.h found wrong, if anything.
  std::string halvesFault, matrixFault, bfloat16Fault;
};

// Each is empty if nothing is in the way, and otherwise reads like "the device lacks shaderInt64".
std::string obstacleTo(const PathTarget& target, const Capabilities& device);
// Of the matrix path's kernels that multiply in bf16.
std::string obstacleToBfloat16(const Capabilities& device);

// A target for each path, in the order in which the device would take them if it could.
std::vector<PathTarget> rankPaths(const Capabilities& device);

// The features that kvx would use, with the device's best path.
Features usefulFeatures(const Capabilities& device);

// The subgroup size for a thread block of `threads`: one that leaves no lane idle, as near to
// `usual` as the device allows, or the narrowest if that is under 32. 0 if there is no choice.
std::uint32_t subgroupSizeFor(std::uint32_t threads, std::uint32_t usual,
                              const Capabilities& device);

}  // namespace kvx::vulkan

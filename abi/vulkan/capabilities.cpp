#include "abi/vulkan/capabilities.h"

#include <algorithm>
#include <bit>
#include <span>

#include "support/errors.h"

namespace kvx::vulkan {
namespace {

using enum Feature;

constexpr std::array kPortableNeeds{
    shaderInt64,         shaderInt16,       storageBuffer16BitAccess,
    bufferDeviceAddress, timelineSemaphore, shaderSignedZeroInfNanPreserveFloat32};
constexpr std::array kPackedNeeds{shaderFloat16};
constexpr std::array kMatrixNeeds{cooperativeMatrix,        matrix16x8x16Float16,
                                  vulkanMemoryModel,        vulkanMemoryModelDeviceScope,
                                  subgroupSizeControl,      computeFullSubgroups,
                                  subgroupShuffleVoteBallot};
constexpr std::array kBfloat16Needs{shaderBFloat16Type, shaderBFloat16CooperativeMatrix,
                                    matrix16x16x16BFloat16};

std::string firstMissing(std::span<const Feature> needs, const Capabilities& device) {
  for (const Feature need : needs) {
    if (!device.features.has(need)) return concat("the device lacks ", nameOf(need));
  }
  for (const Feature need : needs) {
    if (device.disabled.has(need)) return concat("the VkDevice was made without ", nameOf(need));
  }
  return {};
}

// Every path's atomics and fences have device scope, whichever memory model the module declares.
std::string obstacleToDeviceScope(const Capabilities& device) {
  if (device.disabled.has(vulkanMemoryModel) ||
      !device.disabled.has(vulkanMemoryModelDeviceScope)) {
    return {};
  }
  return "the VkDevice was made with vulkanMemoryModel but without vulkanMemoryModelDeviceScope";
}

std::string firstOf(std::initializer_list<std::string> obstacles) {
  const auto* found = std::ranges::find_if_not(obstacles, &std::string::empty);
  return found == obstacles.end() ? "" : *found;
}

}  // namespace

std::string obstacleTo(Path path, const Capabilities& device) {
  if (path == Path::Portable) {
    return firstOf({firstMissing(kPortableNeeds, device), obstacleToDeviceScope(device)});
  }
  if (path == Path::Packed) {
    return firstOf({obstacleTo(Path::Portable, device), firstMissing(kPackedNeeds, device),
                    device.halvesFault});
  }
  const bool hasLanes = (device.subgroupSizes & kMatrixLanes) != 0;
  return firstOf({obstacleTo(Path::Packed, device), firstMissing(kMatrixNeeds, device),
                  hasLanes ? "" : concat("the device has no subgroups of ", kMatrixLanes),
                  device.matrixFault});
}

std::string obstacleToBfloat16(const Capabilities& device) {
  return firstOf({obstacleTo(Path::Matrix, device), firstMissing(kBfloat16Needs, device),
                  device.bfloat16Fault});
}

Features usefulFeatures(const Capabilities& device) {
  Features useful;
  const auto add = [&](std::span<const Feature> needs, const std::string& obstacle) {
    if (!obstacle.empty()) return;
    for (const Feature need : needs) useful.set(need);
  };
  add(kPortableNeeds, "");
  add(kPackedNeeds, obstacleTo(Path::Packed, device));
  add(kMatrixNeeds, obstacleTo(Path::Matrix, device));
  add(kBfloat16Needs, obstacleToBfloat16(device));
  // Device scope is wanted in case an engine turns on the memory model for its own kernels.
  for (const Feature feature : {subgroupSizeControl, vulkanMemoryModelDeviceScope}) {
    useful.set(feature, device.features.has(feature));
  }
  return useful;
}

std::uint32_t subgroupSizeFor(Path path, std::uint32_t threads, std::uint32_t usual,
                              const Capabilities& device) {
  if (path == Path::Matrix) return kMatrixLanes;
  if (!device.features.has(subgroupSizeControl) || device.disabled.has(subgroupSizeControl)) {
    return 0;
  }
  const std::uint32_t sizes = device.subgroupSizes;
  const std::uint32_t largestUseful = std::min(1U << std::countr_zero(threads), usual);
  const std::uint32_t useful = sizes & (2 * std::bit_floor(largestUseful) - 1);
  return useful != 0 ? std::bit_floor(useful) : sizes & (0 - sizes);
}

}  // namespace kvx::vulkan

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
constexpr std::array kSubgroupNeeds{subgroupSizeControl, computeFullSubgroups,
                                    subgroupShuffleVoteBallot};
constexpr std::array kCooperativeNeeds{cooperativeMatrix, vulkanMemoryModel,
                                       vulkanMemoryModelDeviceScope};
constexpr std::array kMatrixNeeds{matrix16x8x16Float16};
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

std::string obstacleToSubgroups(std::uint32_t lanes, const Capabilities& device) {
  const bool hasLanes = (device.subgroupSizes & lanes) != 0;
  return firstOf({firstMissing(kSubgroupNeeds, device),
                  hasLanes ? "" : concat("the device has no subgroups of ", lanes)});
}

std::string obstacleToShape(TileShape shape, const Capabilities& device) {
  if (device.tileShapes[std::ranges::find(kTileShapes, shape) - kTileShapes.begin()]) return {};
  return concat("the device lists no ", shape.text(), " matrices of f16");
}

// Such a device, as Intel's are, divides a thread's registers among its lanes. With 32 lanes its
// compiler spills, or even fails.
bool hasNarrowSubgroups(const Capabilities& device) {
  return device.subgroupSizes % kMatrixLanes != 0;
}

// A unit of 16 rows is made for 32 lanes, and a smaller one has a lane for each column.
PathTarget bestCooperativeTarget(const Capabilities& device) {
  const auto* listed = std::ranges::find_if(
      kTileShapes, [&](TileShape shape) { return obstacleToShape(shape, device).empty(); });
  const TileShape shape = listed == kTileShapes.end() ? kTileShapes.front() : *listed;
  const std::uint32_t natural = shape.rows == 16 ? kMatrixLanes : shape.columns;
  const auto distance = [&](std::uint32_t lanes) {
    return std::pair((device.subgroupSizes & lanes) == 0,
                     std::max(lanes, natural) / std::min(lanes, natural));
  };
  return {Path::Cooperative, shape, std::ranges::min(kCooperativeLanes, {}, distance)};
}

}  // namespace

std::string obstacleTo(const PathTarget& target, const Capabilities& device) {
  switch (target.path) {
    case Path::Portable:
      return firstOf({firstMissing(kPortableNeeds, device), obstacleToDeviceScope(device)});
    case Path::Packed:
      return firstOf({obstacleTo(Path::Portable, device), firstMissing(kPackedNeeds, device),
                      device.halvesFault});
    case Path::Subgroup:
      return firstOf({obstacleTo(Path::Packed, device), obstacleToSubgroups(target.lanes, device)});
    case Path::Cooperative:
      return firstOf({obstacleTo(Path::Packed, device), firstMissing(kCooperativeNeeds, device),
                      obstacleToShape(target.shape, device),
                      obstacleToSubgroups(target.lanes, device)});
    case Path::Matrix: break;
  }
  return firstOf({obstacleTo(Path::Packed, device), firstMissing(kCooperativeNeeds, device),
                  firstMissing(kMatrixNeeds, device), obstacleToSubgroups(target.lanes, device),
                  device.matrixFault});
}

std::vector<PathTarget> rankPaths(const Capabilities& device) {
  std::vector<PathTarget> ranked{Path::Matrix, bestCooperativeTarget(device), Path::Subgroup,
                                 Path::Packed, Path::Portable};
  if (hasNarrowSubgroups(device)) std::swap(ranked[2], ranked[3]);
  // A CPU only imitates a matrix unit.
  if (device.isCpu) std::rotate(ranked.begin() + 1, ranked.begin() + 2, ranked.end());
  return ranked;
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
  for (const PathTarget& target : rankPaths(device)) {
    if (target.lanes > 0) add(kSubgroupNeeds, obstacleTo(target, device));
    if (target.path >= Path::Cooperative) add(kCooperativeNeeds, obstacleTo(target, device));
  }
  add(kBfloat16Needs, obstacleToBfloat16(device));
  // Device scope is wanted in case an engine turns on the memory model for its own kernels.
  for (const Feature feature : {subgroupSizeControl, vulkanMemoryModelDeviceScope}) {
    useful.set(feature, device.features.has(feature));
  }
  return useful;
}

std::uint32_t subgroupSizeFor(std::uint32_t threads, std::uint32_t usual,
                              const Capabilities& device) {
  if (!device.features.has(subgroupSizeControl) || device.disabled.has(subgroupSizeControl)) {
    return 0;
  }
  const std::uint32_t sizes = device.subgroupSizes;
  const std::uint32_t largestUseful = std::min(1U << std::countr_zero(threads), usual);
  const std::uint32_t useful = sizes & (2 * std::bit_floor(largestUseful) - 1);
  return useful == 0 || hasNarrowSubgroups(device) ? sizes & (0 - sizes) : std::bit_floor(useful);
}

}  // namespace kvx::vulkan

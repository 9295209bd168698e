// Finds a Vulkan device, learns its limits, and opens it with the features that kernels need.
#pragma once

#include <array>
#include <cstdint>

#include "abi/vulkan/capabilities.h"
#include "runtime/device/vulkan/api.h"

namespace kvx::runtime::vulkan {

struct PhysicalDevice {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  unsigned index = 0;
  Capabilities capabilities;  // less what KVX_VULKAN_DEVICE_FILE takes away
  std::string driverVersion;
  std::array<std::uint8_t, VK_UUID_SIZE> pipelineIdentity{};
  bool isDiscrete = false;
  bool hasMemoryBudget = false;
  std::uint32_t computeUnits = 0;
  std::uint32_t usualSubgroupSize = 0;
  std::uint32_t maxSubgroupsInBlock = UINT32_MAX;  // where their size is pinned
  std::uint32_t maxPushConstantBytes = 0;
  double nanosecondsPerTick = 0;
  std::vector<VkQueueFamilyProperties> queueFamilies;
};

// These fail with KVX_INCOMPATIBLE, naming the cause, if the device can take no path.
void requirePortablePath(const Capabilities& device);
// Devices are numbered discrete GPUs first and CPUs last.
PhysicalDevice findPhysicalDevice(const Instance& instance, unsigned index);
PhysicalDevice describePhysicalDevice(const Instance& instance, VkPhysicalDevice handle);

std::uint32_t firstComputeFamily(const PhysicalDevice& physical);
// With one queue, of that family.
VkDevice createDevice(const Instance& instance, const PhysicalDevice& physical);

}  // namespace kvx::runtime::vulkan

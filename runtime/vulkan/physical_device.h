// Finds a Vulkan device, learns its limits, and opens it with the features that kernels need.
#pragma once

#include <cstdint>

#include "runtime/vulkan/api.h"

namespace kvx::runtime::vulkan {

struct PhysicalDevice {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  DeviceProperties properties;
  VkPhysicalDeviceMemoryProperties memory{};
  std::uint32_t queueFamily = 0;
  std::uint32_t timestampBits = 0;
  double nanosecondsPerTick = 0;
};

// Devices are numbered discrete GPUs first and CPUs last.
PhysicalDevice findPhysicalDevice(const Instance& instance, unsigned index);

// Fails with KVX_INCOMPATIBLE, naming the feature, if the device lacks one.
VkDevice createDevice(const Instance& instance, const PhysicalDevice& physical);

}  // namespace kvx::runtime::vulkan

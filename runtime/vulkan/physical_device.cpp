#include "runtime/vulkan/physical_device.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <string_view>
#include <utility>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

// Core Vulkan does not say how many compute units a device has. These stand in where no vendor's
// extension does: enough for a mid-range GPU, and few for a CPU, where each block is a task.
constexpr std::uint32_t kAssumedGpuUnits = 32;
constexpr std::uint32_t kAssumedCpuUnits = 4;
// Left for aligning a buffer, and for the driver's own rounding.
constexpr std::uint64_t kAllocationSlack = 64 << 10;

// `Extra` is a structure that extends VkPhysicalDeviceProperties2.
template <typename Extra>
Extra query(const Instance& instance, VkPhysicalDevice device, VkStructureType type) {
  Extra extra{.sType = type};
  VkPhysicalDeviceProperties2 properties{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &extra};
  instance.vkGetPhysicalDeviceProperties2(device, &properties);
  return extra;
}

struct Listed {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties core{};
  VkPhysicalDeviceVulkan11Properties v11{};
  VkPhysicalDeviceVulkan12Properties v12{};
};

int rank(const Listed& device) {
  switch (device.core.deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 0;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 1;
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return 3;
    default: return 2;
  }
}

std::vector<Listed> listDevices(const Instance& instance) {
  std::vector<Listed> devices;
  std::set<std::pair<std::array<std::uint8_t, VK_UUID_SIZE>, VkDriverId>> seen;
  for (VkPhysicalDevice handle :
       enumerate<VkPhysicalDevice>([&](auto* count, VkPhysicalDevice* to) {
         instance.vkEnumeratePhysicalDevices(instance.handle, count, to);
       })) {
    Listed device{handle};
    instance.vkGetPhysicalDeviceProperties(handle, &device.core);
    if (device.core.apiVersion >= kApiVersion) {
      device.v11 = query<VkPhysicalDeviceVulkan11Properties>(
          instance, handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
      device.v12 = query<VkPhysicalDeviceVulkan12Properties>(
          instance, handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
      // The loader lists a driver once for every manifest that names it.
      if (!seen.emplace(std::to_array(device.v11.deviceUUID), device.v12.driverID).second) continue;
    }
    devices.push_back(device);
  }
  std::ranges::stable_sort(devices, {}, rank);
  return devices;
}

std::uint32_t computeUnits(const Instance& instance, const Listed& device) {
  const auto extensions =
      enumerate<VkExtensionProperties>([&](auto* count, VkExtensionProperties* to) {
        instance.vkEnumerateDeviceExtensionProperties(device.handle, nullptr, count, to);
      });
  const auto has = [&](std::string_view name) {
    return std::ranges::any_of(extensions, [&](const auto& e) { return e.extensionName == name; });
  };
  if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return query<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
               instance, device.handle,
               VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV)
        .shaderSMCount;
  }
  if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    return query<VkPhysicalDeviceShaderCoreProperties2AMD>(
               instance, device.handle,
               VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
        .activeComputeUnitCount;
  }
  const bool isCpu = device.core.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  return isCpu ? kAssumedCpuUnits : kAssumedGpuUnits;
}

// Before Mesa 25, lavapipe ends a shader's loops after 65535 iterations in all, and says nothing.
bool cutsLoopsShort(const Listed& device) {
  constexpr int kFirstGoodMesa = 25;
  constexpr std::string_view kPrefix = "Mesa ";
  const std::string_view info = device.v12.driverInfo;
  if (device.v12.driverID != VK_DRIVER_ID_MESA_LLVMPIPE || !info.starts_with(kPrefix)) return false;
  int major = 0;
  std::from_chars(info.data() + kPrefix.size(), info.data() + info.size(), major);
  return major < kFirstGoodMesa;
}

// The features that kvx asks about, chained for a query or for creating a device.
struct Features : Resource {
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

}  // namespace

PhysicalDevice findPhysicalDevice(const Instance& instance, unsigned index) {
  const std::vector<Listed> devices = listDevices(instance);
  if (index >= devices.size()) {
    fail(KVX_NOT_FOUND, "Vulkan has ", devices.size(),
         devices.size() == 1 ? " device" : " devices");
  }
  const Listed& device = devices[index];
  if (device.core.apiVersion < kApiVersion) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " lacks Vulkan 1.2");
  }
  if (!device.v12.shaderSignedZeroInfNanPreserveFloat32) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " lacks shaderSignedZeroInfNanPreserveFloat32");
  }
  if (cutsLoopsShort(device)) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " of ", device.v12.driverInfo,
         " cuts long loops short; kvx needs Mesa 25 or later");
  }
  const auto families =
      enumerate<VkQueueFamilyProperties>([&](auto* count, VkQueueFamilyProperties* to) {
        instance.vkGetPhysicalDeviceQueueFamilyProperties(device.handle, count, to);
      });
  const auto family = std::ranges::find_if(
      families, [](const auto& each) { return (each.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (family == families.end()) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " has no compute queue");
  }

  const VkPhysicalDeviceLimits& limits = device.core.limits;
  PhysicalDevice physical{
      .handle = device.handle,
      .properties = {.id = concat("vulkan:", index),
                     .name = device.core.deviceName,
                     .target = "vulkan-portable",
                     .driverVersion = concat(device.v12.driverName, " ", device.v12.driverInfo),
                     .tensors = {kDLVulkan, static_cast<std::int32_t>(index)},
                     .isCpu = device.core.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU,
                     .computeUnits = computeUnits(instance, device),
                     .maxBlocks = limits.maxComputeWorkGroupCount[0],
                     .maxThreads = std::min(limits.maxComputeWorkGroupInvocations,
                                            limits.maxComputeWorkGroupSize[0]),
                     .maxSharedBytes = limits.maxComputeSharedMemorySize,
                     .maxAllocationBytes = device.v11.maxMemoryAllocationSize - kAllocationSlack},
      .queueFamily = static_cast<std::uint32_t>(family - families.begin()),
      .timestampBits = family->timestampValidBits,
      .nanosecondsPerTick = limits.timestampPeriod};
  instance.vkGetPhysicalDeviceMemoryProperties(device.handle, &physical.memory);
  return physical;
}

VkDevice createDevice(const Instance& instance, const PhysicalDevice& physical) {
  Features present;
  instance.vkGetPhysicalDeviceFeatures2(physical.handle, &present.core);
  Features enabled;
  const auto need = [&](VkBool32 has, const char* name) {
    if (!has) fail(KVX_INCOMPATIBLE, physical.properties.name, " lacks the Vulkan feature ", name);
    return VK_TRUE;
  };
#define KVX_NEED(group, name) enabled.group.name = need(present.group.name, #name)
  KVX_NEED(core.features, shaderInt64);
  KVX_NEED(core.features, shaderInt16);
  KVX_NEED(v11, storageBuffer16BitAccess);
  KVX_NEED(v12, bufferDeviceAddress);
  KVX_NEED(v12, timelineSemaphore);
#undef KVX_NEED

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = physical.queueFamily,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &enabled.core,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue};
  VkDevice device = VK_NULL_HANDLE;
  check(instance.vkCreateDevice(physical.handle, &info, nullptr, &device), "open the device");
  return device;
}

}  // namespace kvx::runtime::vulkan

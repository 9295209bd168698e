#include "runtime/device/vulkan/physical_device.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <set>
#include <string_view>
#include <utility>

#include "abi/vulkan/description.h"
#include "abi/vulkan/matrix_shapes.h"
#include "runtime/device/vulkan/features.h"
#include "runtime/device/vulkan/loader.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

// Core Vulkan does not say how many compute units a device has. These stand in where no vendor's
// extension does: enough for a mid-range GPU, and few for a CPU, where each thread block is a task.
constexpr std::uint32_t kAssumedGpuUnits = 32;
constexpr std::uint32_t kAssumedCpuUnits = 4;
// Multiplications in one submit, for each compute unit. They should take a fraction of the two
// seconds after which the strictest watchdogs reset a GPU.
constexpr std::uint64_t kDiscreteSubmitWork = 1 << 30;
constexpr std::uint64_t kOtherSubmitWork = 1 << 28;
constexpr std::uint64_t kGpuSubmitSeconds = 60;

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

Listed listed(const Instance& instance, VkPhysicalDevice handle) {
  Listed device{handle};
  instance.vkGetPhysicalDeviceProperties(handle, &device.core);
  if (device.core.apiVersion < kApiVersion) return device;
  device.v11 = query<VkPhysicalDeviceVulkan11Properties>(
      instance, handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  device.v12 = query<VkPhysicalDeviceVulkan12Properties>(
      instance, handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  return device;
}

auto identityOf(const Listed& device) {
  return std::pair(std::to_array(device.v11.deviceUUID), device.v12.driverID);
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

bool isGoodCpu(const Listed& device) {
  return device.core.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU &&
         device.core.apiVersion >= kApiVersion && !cutsLoopsShort(device);
}

int rank(const Listed& device) {
  switch (device.core.deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 0;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 1;
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return isGoodCpu(device) ? 3 : 4;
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
    const Listed device = listed(instance, handle);
    // The loader lists a driver once for every manifest that names it.
    if (device.core.apiVersion >= kApiVersion && !seen.insert(identityOf(device)).second) continue;
    devices.push_back(device);
  }
  std::ranges::stable_sort(devices, {}, rank);
  return devices;
}

std::uint32_t computeUnits(const Instance& instance, const Listed& device,
                           const Extensions& extensions) {
  if (extensions.has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return query<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
               instance, device.handle,
               VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV)
        .shaderSMCount;
  }
  if (extensions.has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    return query<VkPhysicalDeviceShaderCoreProperties2AMD>(
               instance, device.handle,
               VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
        .activeComputeUnitCount;
  }
  const bool isCpu = device.core.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  return isCpu ? kAssumedCpuUnits : kAssumedGpuUnits;
}

void findMatrixShapes(const Instance& instance, VkPhysicalDevice device, Capabilities& can) {
  Features& features = can.features;
  can.tileShapes.reset();
  if (!features.has(Feature::cooperativeMatrix)) return;
  const auto shapes = enumerate<VkCooperativeMatrixPropertiesKHR>(
      [&](auto* count, VkCooperativeMatrixPropertiesKHR* to) {
        if (to)
          std::fill_n(to, *count,
                      VkCooperativeMatrixPropertiesKHR{
                          VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
        instance.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(device, count, to);
      });
  for (const VkCooperativeMatrixPropertiesKHR& shape : shapes) {
    if (shape.AType != shape.BType || shape.CType != VK_COMPONENT_TYPE_FLOAT32_KHR ||
        shape.ResultType != shape.CType || shape.scope != VK_SCOPE_SUBGROUP_KHR) {
      continue;
    }
    const auto* usable =
        std::ranges::find(kTileShapes, TileShape{shape.MSize, shape.NSize, shape.KSize});
    if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && usable != kTileShapes.end()) {
      can.tileShapes.set(usable - kTileShapes.begin());
    }
    if (shape.MSize != 16 || shape.KSize != 16) continue;
    if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape.NSize == kFloat16Matrix.columns) {
      features.set(Feature::matrix16x8x16Float16);
    }
    if (shape.AType == VK_COMPONENT_TYPE_BFLOAT16_KHR && shape.NSize == kBFloat16Matrix.columns) {
      features.set(Feature::matrix16x16x16BFloat16);
    }
  }
}

void findSubgroups(const Instance& instance, const Listed& device, PhysicalDevice& physical) {
  constexpr VkSubgroupFeatureFlags kOperations =
      VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT |
      VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_BALLOT_BIT;
  Capabilities& can = physical.capabilities;
  can.features.set(Feature::subgroupShuffleVoteBallot,
                   (device.v11.subgroupSupportedOperations & kOperations) == kOperations);
  can.subgroupSizes = physical.usualSubgroupSize = device.v11.subgroupSize;
  if (!can.features.has(Feature::subgroupSizeControl)) return;
  const auto control = query<VkPhysicalDeviceSubgroupSizeControlProperties>(
      instance, device.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
  if ((control.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0) {
    can.features.set(Feature::subgroupSizeControl, false);
    return;
  }
  can.subgroupSizes = 2 * control.maxSubgroupSize - control.minSubgroupSize;
  physical.maxSubgroupsInBlock = control.maxComputeWorkgroupSubgroups;
}

void findLimits(const Instance& instance, const Listed& device, const Extensions& extensions,
                PhysicalDevice& physical) {
  const VkPhysicalDeviceLimits& limits = device.core.limits;
  Capabilities& can = physical.capabilities;
  can.maxMemoryAllocationSize = device.v11.maxMemoryAllocationSize;
  can.maxMemoryAllocationCount = limits.maxMemoryAllocationCount;
  if (extensions.has(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) {
    can.maxBufferSize =
        query<VkPhysicalDeviceMaintenance4Properties>(
            instance, device.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES)
            .maxBufferSize;
  }
  can.maxStorageBufferRange = limits.maxStorageBufferRange;
  can.maxComputeSharedMemorySize = limits.maxComputeSharedMemorySize;
  can.maxComputeWorkGroupInvocations =
      std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
  can.maxComputeWorkGroupCount = limits.maxComputeWorkGroupCount[0];
  can.maxSubmitWork =
      physical.computeUnits * (physical.isDiscrete ? kDiscreteSubmitWork : kOtherSubmitWork);
  // A CPU may be slow for any number of reasons, but it does not hang.
  if (!can.isCpu) can.maxSubmitSeconds = kGpuSubmitSeconds;
}

PhysicalDevice describe(const Instance& instance, const Listed& device, unsigned index) {
  if (device.core.apiVersion < kApiVersion) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " lacks Vulkan 1.2");
  }
  if (cutsLoopsShort(device)) {
    fail(KVX_INCOMPATIBLE, device.core.deviceName, " of ", device.v12.driverInfo,
         " cuts long loops short, and kvx needs Mesa 25 or later");
  }
  const Extensions extensions(instance, device.handle);
  const VkPhysicalDeviceType type = device.core.deviceType;
  PhysicalDevice physical{
      .handle = device.handle,
      .index = index,
      .capabilities = {.name = device.core.deviceName,
                       .features = {},
                       .isCpu = type == VK_PHYSICAL_DEVICE_TYPE_CPU},
      .driverVersion = concat(device.v12.driverName, " ", device.v12.driverInfo),
      .pipelineIdentity = std::to_array(device.core.pipelineCacheUUID),
      .isDiscrete = type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
      .hasMemoryBudget = extensions.has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME),
      .computeUnits = computeUnits(instance, device, extensions),
      .maxPushConstantBytes = device.core.limits.maxPushConstantsSize,
      .nanosecondsPerTick = device.core.limits.timestampPeriod,
      .queueFamilies =
          enumerate<VkQueueFamilyProperties>([&](auto* count, VkQueueFamilyProperties* to) {
            instance.vkGetPhysicalDeviceQueueFamilyProperties(device.handle, count, to);
          })};
  Features& features = physical.capabilities.features;
  querySupport(instance, device.handle, extensions, features);
  features.set(Feature::shaderSignedZeroInfNanPreserveFloat32,
               device.v12.shaderSignedZeroInfNanPreserveFloat32 != VK_FALSE);
  features.set(Feature::unifiedMemory,
               physical.capabilities.isCpu || type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU);
  findMatrixShapes(instance, device.handle, physical.capabilities);
  findSubgroups(instance, device, physical);
  findLimits(instance, device, extensions, physical);
  if (const char* file = std::getenv(kDescriptionVariable); file && *file) {
    try {
      impose(readDescription(file), physical.capabilities);
    } catch (const std::invalid_argument& error) {
      fail(KVX_INVALID_ARGUMENT, error.what());
    }
  }
  requirePortablePath(physical.capabilities);
  return physical;
}

}  // namespace

void requirePortablePath(const Capabilities& device) {
  const std::string obstacle = obstacleTo(Path::Portable, device);
  if (!obstacle.empty()) fail(KVX_INCOMPATIBLE, "kvx cannot use ", device.name, ": ", obstacle);
}

PhysicalDevice findPhysicalDevice(const Instance& instance, unsigned index) {
  const std::vector<Listed> devices = listDevices(instance);
  if (devices.empty()) fail(KVX_NOT_FOUND, "Vulkan has no device; ", adviceOnDrivers());
  if (index >= devices.size()) {
    fail(KVX_NOT_FOUND, "Vulkan has ", devices.size(),
         devices.size() == 1 ? " device" : " devices");
  }
  try {
    return describe(instance, devices[index], index);
  } catch (const Error& error) {
    if (error.status() != KVX_INCOMPATIBLE || std::ranges::any_of(devices, isGoodCpu)) throw;
    fail(KVX_INCOMPATIBLE, error.what(), "; ", adviceOnDrivers());
  }
}

PhysicalDevice describePhysicalDevice(const Instance& instance, VkPhysicalDevice handle) {
  const std::vector<Listed> devices = listDevices(instance);
  const Listed device = listed(instance, handle);
  return describe(instance, device,
                  std::ranges::find(devices, identityOf(device), identityOf) - devices.begin());
}

std::uint32_t firstComputeFamily(const PhysicalDevice& physical) {
  const auto& families = physical.queueFamilies;
  const auto family = std::ranges::find_if(
      families, [](const auto& each) { return (each.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (family == families.end()) {
    fail(KVX_INCOMPATIBLE, physical.capabilities.name, " has no compute queue");
  }
  return family - families.begin();
}

VkDevice createDevice(const Instance& instance, const PhysicalDevice& physical) {
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = firstComputeFamily(physical),
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                          .queueCreateInfoCount = 1,
                          .pQueueCreateInfos = &queue};
  FeatureRequest request(usefulFeatures(physical.capabilities));
  request.addTo(info);
  VkDevice device = VK_NULL_HANDLE;
  check(instance.vkCreateDevice(physical.handle, &info, nullptr, &device), "open the device");
  return device;
}

}  // namespace kvx::runtime::vulkan

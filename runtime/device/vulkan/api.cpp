#include "runtime/device/vulkan/api.h"

#include "runtime/device/vulkan/loader.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {

void check(VkResult result, const char* action) {
  switch (result) {
    case VK_SUCCESS: return;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
    case VK_ERROR_MEMORY_MAP_FAILED:
      fail(KVX_OUT_OF_MEMORY, "Vulkan could not ", action, ": out of memory");
    case VK_ERROR_DEVICE_LOST:
      fail(KVX_DEVICE_ERROR, "Vulkan could not ", action, ": the device was lost");
    default:
      fail(KVX_DEVICE_ERROR, "Vulkan could not ", action, ": VkResult ", static_cast<int>(result));
  }
}

Instance::Instance() : Instance(createOwnInstance(), openOwnLoader()) { isOwned = true; }

Instance::Instance(VkInstance instance, PFN_vkGetInstanceProcAddr find) : handle(instance) {
#define KVX_LOAD(name) name = reinterpret_cast<PFN_##name>(find(handle, #name));
  KVX_VULKAN_INSTANCE_FUNCTIONS(KVX_LOAD)
#undef KVX_LOAD
  if (!vkGetPhysicalDeviceProperties2) fail(KVX_INCOMPATIBLE, "the instance lacks Vulkan 1.2");
}

Instance::~Instance() {
  if (isOwned) vkDestroyInstance(handle, nullptr);
}

LogicalDevice::LogicalDevice(Instance& instance, VkDevice device)
    : instance(instance), handle(device) {
  const auto find = [&](const char* name) {
    const PFN_vkVoidFunction function = instance.vkGetDeviceProcAddr(handle, name);
    if (!function) {
      fail(KVX_INCOMPATIBLE, "the VkDevice has no ", name, "; its instance needs Vulkan 1.2");
    }
    return function;
  };
#define KVX_LOAD(name) name = reinterpret_cast<PFN_##name>(find(#name));
  KVX_VULKAN_DEVICE_FUNCTIONS(KVX_LOAD)
#undef KVX_LOAD
}

LogicalDevice::~LogicalDevice() {
  if (isAbandoned) instance.isOwned = false;
  if (instance.isOwned) vkDestroyDevice(handle, nullptr);
}

}  // namespace kvx::runtime::vulkan

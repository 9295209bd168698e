#include "codegen/tool/devices.h"

#include <cuda.h>
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

// A driver is never closed: once initialized, it has threads of its own.
#define KVX_FUNCTION(driver, name) reinterpret_cast<decltype(&(name))>(dlsym(driver, #name))

namespace kvx::gen {

std::vector<std::string> presentCudaTargets() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return {};
  const auto init = KVX_FUNCTION(driver, cuInit);
  const auto getDevice = KVX_FUNCTION(driver, cuDeviceGet);
  const auto getAttribute = KVX_FUNCTION(driver, cuDeviceGetAttribute);
  if (!init || !getDevice || !getAttribute || init(0) != CUDA_SUCCESS) return {};

  std::vector<std::string> names;
  CUdevice device = 0;
  for (int ordinal = 0; getDevice(&device, ordinal) == CUDA_SUCCESS; ++ordinal) {
    int major = 0;
    int minor = 0;
    getAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    getAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    names.push_back("sm_" + std::to_string(10 * major + minor));
  }
  return names;
}

bool hasVulkanDevice() {
  void* loader = dlopen("libvulkan.so.1", RTLD_LAZY);
  if (loader == nullptr) return false;
  const auto create = KVX_FUNCTION(loader, vkCreateInstance);
  const auto enumerate = KVX_FUNCTION(loader, vkEnumeratePhysicalDevices);
  const auto destroy = KVX_FUNCTION(loader, vkDestroyInstance);
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  VkInstance instance = VK_NULL_HANDLE;
  if (!create || !enumerate || !destroy || create(&info, nullptr, &instance) != VK_SUCCESS) {
    return false;
  }
  uint32_t count = 0;
  const bool found = enumerate(instance, &count, nullptr) == VK_SUCCESS && count > 0;
  destroy(instance, nullptr);
  return found;
}

}  // namespace kvx::gen

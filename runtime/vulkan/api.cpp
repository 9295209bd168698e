#include "runtime/vulkan/api.h"

#include <dlfcn.h>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

PFN_vkGetInstanceProcAddr openLoader() {
  // Never closed: drivers and layers may keep threads running.
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
  if (!symbol) fail(KVX_NOT_FOUND, "there is no Vulkan loader (", dlerror(), ")");
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(symbol);
}

}  // namespace

void check(VkResult result, const char* action) {
  switch (result) {
    case VK_SUCCESS: return;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
      fail(KVX_OUT_OF_MEMORY, "Vulkan could not ", action, ": out of memory");
    case VK_ERROR_DEVICE_LOST:
      fail(KVX_DEVICE_ERROR, "Vulkan could not ", action, ": the device was lost");
    default:
      fail(KVX_DEVICE_ERROR, "Vulkan could not ", action, ": VkResult ", static_cast<int>(result));
  }
}

Instance::Instance() {
  static const PFN_vkGetInstanceProcAddr find = openLoader();
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "kvx", .apiVersion = kApiVersion};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  const VkResult result = create(&info, nullptr, &handle);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail(KVX_NOT_FOUND, "there is no Vulkan driver");
  check(result, "start");
#define KVX_LOAD(name) name = reinterpret_cast<PFN_##name>(find(handle, #name));
  KVX_VULKAN_INSTANCE_FUNCTIONS(KVX_LOAD)
#undef KVX_LOAD
}

LogicalDevice::LogicalDevice(const Instance& instance, VkDevice device) : handle(device) {
#define KVX_LOAD(name) \
  name = reinterpret_cast<PFN_##name>(instance.vkGetDeviceProcAddr(handle, #name));
  KVX_VULKAN_DEVICE_FUNCTIONS(KVX_LOAD)
#undef KVX_LOAD
}

}  // namespace kvx::runtime::vulkan

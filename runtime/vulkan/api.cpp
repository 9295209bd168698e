#include "runtime/vulkan/api.h"

#include <dlfcn.h>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

VkInstance createInstance() {
  // Devices need only kApiVersion; this lets those that have more load newer SPIR-V.
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "kvx",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  const auto create =
      reinterpret_cast<PFN_vkCreateInstance>(openLoader()(nullptr, "vkCreateInstance"));
  const auto createOne = [&] {
    VkInstance instance = VK_NULL_HANDLE;
    const VkResult result = create(&info, nullptr, &instance);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail(KVX_NOT_FOUND, "there is no Vulkan driver");
    check(result, "start");
    return instance;
  };
  // Drivers are unloaded with the last instance. NVIDIA's is reported to number lanes wrongly after
  // about ten such rounds, so one instance stays.
  [[maybe_unused]] static auto* const kKeepsDriversLoaded = createOne();
  return createOne();
}

}  // namespace

PFN_vkGetInstanceProcAddr openLoader() {
  // Never closed: drivers and layers may keep threads running.
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
  if (!symbol) fail(KVX_NOT_FOUND, "there is no Vulkan loader (", dlerror(), ")");
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(symbol);
}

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

Instance::Instance() : Instance(createInstance(), openLoader()) { isOwned = true; }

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

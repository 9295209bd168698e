// A Vulkan instance, and the entry points that kvx uses.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "abi/vulkan/capabilities.h"
#include "runtime/device/driver.h"

#define KVX_VULKAN_INSTANCE_FUNCTIONS(X)               \
  X(vkDestroyInstance)                                 \
  X(vkEnumeratePhysicalDevices)                        \
  X(vkEnumerateDeviceExtensionProperties)              \
  X(vkGetPhysicalDeviceProperties)                     \
  X(vkGetPhysicalDeviceProperties2)                    \
  X(vkGetPhysicalDeviceFeatures2)                      \
  X(vkGetPhysicalDeviceMemoryProperties2)              \
  X(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR) \
  X(vkGetPhysicalDeviceQueueFamilyProperties)          \
  X(vkCreateDevice)                                    \
  X(vkGetDeviceProcAddr)

#define KVX_VULKAN_DEVICE_FUNCTIONS(X) \
  X(vkDestroyDevice)                   \
  X(vkGetDeviceQueue)                  \
  X(vkQueueSubmit)                     \
  X(vkCreateBuffer)                    \
  X(vkDestroyBuffer)                   \
  X(vkGetBufferMemoryRequirements)     \
  X(vkGetBufferDeviceAddress)          \
  X(vkAllocateMemory)                  \
  X(vkFreeMemory)                      \
  X(vkBindBufferMemory)                \
  X(vkMapMemory)                       \
  X(vkCreateShaderModule)              \
  X(vkDestroyShaderModule)             \
  X(vkCreatePipelineLayout)            \
  X(vkDestroyPipelineLayout)           \
  X(vkCreateComputePipelines)          \
  X(vkCreatePipelineCache)             \
  X(vkDestroyPipelineCache)            \
  X(vkGetPipelineCacheData)            \
  X(vkDestroyPipeline)                 \
  X(vkCreateSemaphore)                 \
  X(vkDestroySemaphore)                \
  X(vkGetSemaphoreCounterValue)        \
  X(vkWaitSemaphores)                  \
  X(vkCreateQueryPool)                 \
  X(vkDestroyQueryPool)                \
  X(vkGetQueryPoolResults)             \
  X(vkCreateCommandPool)               \
  X(vkDestroyCommandPool)              \
  X(vkAllocateCommandBuffers)          \
  X(vkBeginCommandBuffer)              \
  X(vkEndCommandBuffer)                \
  X(vkCmdBindPipeline)                 \
  X(vkCmdPushConstants)                \
  X(vkCmdDispatch)                     \
  X(vkCmdCopyBuffer)                   \
  X(vkCmdPipelineBarrier)              \
  X(vkCmdResetQueryPool)               \
  X(vkCmdWriteTimestamp)

#define KVX_VULKAN_DECLARE(name) PFN_##name name = nullptr;

namespace kvx::runtime::vulkan {

using namespace kvx::vulkan;  // what the driver shares with the compiler

inline constexpr std::uint32_t kApiVersion = VK_API_VERSION_1_2;

// Fails unless `result` is success; `action` completes "Vulkan could not ...".
void check(VkResult result, const char* action);

// The two calls that list things: `list(&count, data)`.
template <typename T, typename List>
std::vector<T> enumerate(List list) {
  std::uint32_t count = 0;
  list(&count, nullptr);
  std::vector<T> items(count);
  list(&count, items.data());
  items.resize(count);
  return items;
}

struct Instance : Resource {
  // Makes one. Fails with KVX_NOT_FOUND if there is no loader or no driver.
  Instance();
  // Borrows an engine's.
  Instance(VkInstance instance, PFN_vkGetInstanceProcAddr find);
  ~Instance() override;

  VkInstance handle;
  bool isOwned = false;
  KVX_VULKAN_INSTANCE_FUNCTIONS(KVX_VULKAN_DECLARE)
};

struct LogicalDevice : Resource {
  // The device is kvx's to destroy if the instance is.
  LogicalDevice(Instance& instance, VkDevice device);
  ~LogicalDevice() override;

  Instance& instance;
  VkDevice handle;
  // Work that never ended may still use any object, and destroying one could wait for it.
  mutable std::atomic<bool> isAbandoned = false;
  KVX_VULKAN_DEVICE_FUNCTIONS(KVX_VULKAN_DECLARE)
};

// Owns one of a device's objects, and destroys it with `kDestroy`.
template <typename Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(const LogicalDevice& device) : device_(device) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (!device_.isAbandoned) (device_.*kDestroy)(device_.handle, handle_, nullptr);
  }

  // `function` is the vkCreate or vkAllocate that takes this `info`.
  template <typename Function, typename Info>
  void create(Function function, const Info& info, const char* action) {
    Handle created = VK_NULL_HANDLE;
    check(function(device_.handle, &info, nullptr, &created), action);
    handle_ = created;
  }
  [[nodiscard]] const Handle& get() const { return handle_; }

 private:
  const LogicalDevice& device_;
  Handle handle_ = VK_NULL_HANDLE;
};

}  // namespace kvx::runtime::vulkan

// kvx on an engine's own VkDevice, buffers and command buffers; see docs/vulkan.md. Statuses and
// structs follow the rules of kvx.h.
#ifndef KVX_KVX_VULKAN_H
#define KVX_KVX_VULKAN_H

#include <kvx/kvx.h>
#include <vulkan/vulkan_core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kvx_vulkan_needs kvx_vulkan_needs;

typedef struct kvx_vulkan_options {
  size_t struct_size;
  PFN_vkGetInstanceProcAddr get_instance_proc_addr;  // NULL: the system loader's
  VkInstance instance;                               // of Vulkan 1.2 or later
  VkPhysicalDevice physical_device;
  // The rest is only for kvx_vulkan_device_open.
  VkDevice device;
  const VkDeviceCreateInfo* create_info;  // what `device` was made with; read only during the call
  uint32_t queue_family;                  // the queue that kvx shares with the engine
  uint32_t queue_index;
  // Both or neither. Called around kvx's submits, for an engine that submits from other threads.
  void (*lock_queue)(void* user);
  void (*unlock_queue)(void* user);
  void* user;
  const char* pipeline_folder;  // where compiled pipelines are kept; NULL: the default; "": nowhere
} kvx_vulkan_options;

// Finds the features and extensions that kvx would use on the physical device.
KVX_API KVX_CHECKED kvx_status kvx_vulkan_needs_create(const kvx_vulkan_options* options,
                                                       kvx_vulkan_needs** needs);
// Their names, with commas between them: "shaderInt64,shaderInt16,...".
KVX_API const char* kvx_vulkan_needs_features(const kvx_vulkan_needs* needs);
KVX_API const char* kvx_vulkan_needs_extensions(const kvx_vulkan_needs* needs);
// Adds them to `info`. Feature structures that are in its chain already are written to, and the
// others belong to `needs`, which must be kept for as long as `info` is used.
KVX_API KVX_CHECKED kvx_status kvx_vulkan_needs_enable(kvx_vulkan_needs* needs,
                                                       VkDeviceCreateInfo* info);
KVX_API void kvx_vulkan_needs_release(kvx_vulkan_needs* needs);

// The instance and the VkDevice must outlive the result and its caches. It takes the best path that
// the enabled features allow.
//
// On it, the stream of a step or an append may be a VkCommandBuffer that is being recorded. Submit
// that once, to kvx's queue, before the cache's next call with another stream. Every other call
// takes the NULL stream, which is the queue.
KVX_API KVX_CHECKED kvx_status kvx_vulkan_device_open(const kvx_vulkan_options* options,
                                                      kvx_device** device);

// While a command buffer is reusable, steps are captured in it as in a CUDA graph, and it can be
// submitted after any later plan. Unset this before freeing it, or recording it for one submit.
KVX_API KVX_CHECKED kvx_status kvx_vulkan_set_reusable(kvx_device* device, VkCommandBuffer commands,
                                                       uint32_t reusable);

// Lets tensors and a kvx_allocator's memory lie in the first `bytes` of a buffer that is bound to
// memory. Its usage must include SHADER_DEVICE_ADDRESS, and for uploads and downloads TRANSFER_DST
// and TRANSFER_SRC. `*data` is its device address, for DLTensor::data.
KVX_API KVX_CHECKED kvx_status kvx_vulkan_buffer_register(kvx_device* device, VkBuffer buffer,
                                                          size_t bytes, void** data);
KVX_API KVX_CHECKED kvx_status kvx_vulkan_buffer_unregister(kvx_device* device, void* data);

#ifdef __cplusplus
}
#endif

#endif

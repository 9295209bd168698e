// The C API of kvx_vulkan.h.
#include "runtime/api/internal.h"
#include "runtime/api/structs.h"
#include "runtime/device/vulkan/driver.h"
#include "runtime/device/vulkan/features.h"
#include "runtime/device/vulkan/loader.h"
// After api.h, which includes Vulkan's header without prototypes.
#include "kvx/kvx_vulkan.h"

// NOLINTBEGIN(google-build-using-namespace): the C API is global
using namespace kvx::runtime;
using namespace kvx::runtime::vulkan;
// NOLINTEND(google-build-using-namespace)

struct kvx_vulkan_needs : FeatureRequest {
  using FeatureRequest::FeatureRequest;
};

namespace {

void requireGiven(const void* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
}

Opening findDevice(const kvx_vulkan_options& options) {
  requireGiven(options.instance, "options: instance");
  requireGiven(options.physical_device, "options: physical_device");
  Opening opening{std::make_unique<Instance>(options.instance, options.get_instance_proc_addr
                                                                   ? options.get_instance_proc_addr
                                                                   : openSystemLoader())};
  opening.physical = describePhysicalDevice(*opening.instance, options.physical_device);
  return opening;
}

void checkQueue(const kvx_vulkan_options& options, const PhysicalDevice& physical) {
  const std::span queues(options.create_info->pQueueCreateInfos,
                         options.create_info->queueCreateInfoCount);
  const auto isIt = [&](const VkDeviceQueueCreateInfo& made) {
    return made.queueFamilyIndex == options.queue_family && options.queue_index < made.queueCount &&
           made.flags == 0;
  };
  require(std::ranges::any_of(queues, isIt), "options: create_info has no plain queue ",
          options.queue_index, " of family ", options.queue_family);
  require(options.queue_family < physical.queueFamilies.size() &&
              (physical.queueFamilies[options.queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT) != 0,
          "options: queue family ", options.queue_family, " cannot compute");
  require(!options.lock_queue == !options.unlock_queue,
          "options: give both lock_queue and unlock_queue, or neither");
}

VulkanDriver& borrowedDriver(kvx_device* device) {
  auto* driver = dynamic_cast<VulkanDriver*>(&driverOf(device));
  require(driver && driver->isBorrowed(), "device ", driverOf(device).properties().id,
          " was not opened with kvx_vulkan_device_open");
  return *driver;
}

}  // namespace

kvx_status kvx_vulkan_needs_create(const kvx_vulkan_options* options, kvx_vulkan_needs** needs) {
  return guarded([&] {
    requireGiven(static_cast<void*>(needs), "needs");
    *needs = nullptr;
    const Opening opening = findDevice(readStruct(options, "options"));
    *needs = new kvx_vulkan_needs(usefulFeatures(opening.physical.capabilities));
  });
}

const char* kvx_vulkan_needs_features(const kvx_vulkan_needs* needs) {
  return needs ? needs->featureNames().c_str() : "";
}

const char* kvx_vulkan_needs_extensions(const kvx_vulkan_needs* needs) {
  return needs ? needs->extensionNames().c_str() : "";
}

kvx_status kvx_vulkan_needs_enable(kvx_vulkan_needs* needs, VkDeviceCreateInfo* info) {
  return guarded([&] {
    requireGiven(needs, "needs");
    requireGiven(info, "info");
    needs->addTo(*info);
  });
}

void kvx_vulkan_needs_release(kvx_vulkan_needs* needs) { delete needs; }

kvx_status kvx_vulkan_device_open(const kvx_vulkan_options* options, kvx_device** device) {
  return guarded([&] {
    requireGiven(static_cast<void*>(device), "device");
    *device = nullptr;
    const kvx_vulkan_options given = readStruct(options, "options");
    requireGiven(given.device, "options: device");
    requireGiven(given.create_info, "options: create_info");
    Opening opening = findDevice(given);
    checkQueue(given, opening.physical);
    opening.physical.capabilities.disabled = disabledBy(*given.create_info);
    requirePortablePath(opening.physical.capabilities);
    opening.device = given.device;
    opening.queueFamily = given.queue_family;
    opening.queueIndex = given.queue_index;
    if (given.lock_queue) {
      opening.turn = [given](const std::function<void()>& submit) {
        given.lock_queue(given.user);
        submit();
        given.unlock_queue(given.user);
      };
    }
    if (given.pipeline_folder) opening.pipelineFolder = given.pipeline_folder;
    *device = deviceFor(std::make_shared<VulkanDriver>(std::move(opening)));
  });
}

kvx_status kvx_vulkan_set_reusable(kvx_device* device, VkCommandBuffer commands,
                                   uint32_t reusable) {
  return guarded([&] {
    requireGiven(commands, "commands");
    borrowedDriver(device).setReusable(commands, reusable != 0);
  });
}

kvx_status kvx_vulkan_buffer_register(kvx_device* device, VkBuffer buffer, size_t bytes,
                                      void** data) {
  return guarded([&] {
    requireGiven(static_cast<void*>(data), "data");
    *data = nullptr;
    requireGiven(buffer, "buffer");
    // NOLINTNEXTLINE(performance-no-int-to-ptr): DLTensor holds device addresses as pointers
    *data = reinterpret_cast<void*>(borrowedDriver(device).allocator().borrow(buffer, bytes));
  });
}

kvx_status kvx_vulkan_buffer_unregister(kvx_device* device, void* data) {
  return guarded(
      [&] { borrowedDriver(device).allocator().giveBack(reinterpret_cast<Address>(data)); });
}

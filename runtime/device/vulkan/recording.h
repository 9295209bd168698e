// Launches that are recorded once, and timed by timestamp queries whenever they are replayed.
#pragma once

#include <vector>

#include "runtime/device/vulkan/physical_device.h"
#include "runtime/device/vulkan/queue.h"

namespace kvx::runtime::vulkan {

class TimedRecording : public Recording {
 public:
  TimedRecording(const LogicalDevice& device, const PhysicalDevice& physical, Queue& queue,
                 std::uint32_t family);

  // Where the next command goes.
  VkCommandBuffer next();
  void finish();

  double replay() override;

 private:
  void begin();
  void end();

  const LogicalDevice& device_;
  const PhysicalDevice& physical_;
  Queue& queue_;
  std::uint32_t timestampBits_;
  Owned<VkQueryPool, &LogicalDevice::vkDestroyQueryPool> stamps_;
  CommandPool pool_;
  std::vector<VkCommandBuffer> buffers_;  // a submit each
  std::uint32_t commands_ = 0;            // in the last
};

}  // namespace kvx::runtime::vulkan

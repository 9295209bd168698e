// A device's one queue. Submissions are numbered, and a timeline semaphore counts those finished.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "runtime/vulkan/api.h"

namespace kvx::runtime::vulkan {

// Command buffers, for one thread at a time.
class CommandPool {
 public:
  CommandPool(const LogicalDevice& device, std::uint32_t family);

  [[nodiscard]] VkCommandBuffer allocate() const;
  // Replaces the buffer's commands with those that `commands` records.
  void record(VkCommandBuffer buffer, const std::function<void(VkCommandBuffer)>& commands) const;

 private:
  const LogicalDevice& device_;
  Owned<VkCommandPool, &LogicalDevice::vkDestroyCommandPool> pool_;
};

// Makes all earlier commands finish, and their writes visible to later commands and to the host.
void recordBarrier(const LogicalDevice& device, VkCommandBuffer buffer);

class Queue : public Resource {
 public:
  Queue(const LogicalDevice& device, std::uint32_t family);
  ~Queue() override;

  // Each returns the submission's number.
  std::uint64_t submit(VkCommandBuffer buffer);
  std::uint64_t submit(const std::function<void(VkCommandBuffer)>& commands);

  [[nodiscard]] std::uint64_t submitted();
  [[nodiscard]] std::uint64_t finished() const;
  void wait(std::uint64_t number) const;

 private:
  struct Used {
    VkCommandBuffer buffer;
    std::uint64_t number;
  };

  std::uint64_t submitLocked(VkCommandBuffer buffer);

  const LogicalDevice& device_;
  VkQueue queue_ = VK_NULL_HANDLE;
  Owned<VkSemaphore, &LogicalDevice::vkDestroySemaphore> timeline_;
  std::mutex mutex_;
  CommandPool pool_;
  std::deque<Used> used_;  // the oldest first
  std::uint64_t submitted_ = 0;
};

}  // namespace kvx::runtime::vulkan

// A device's one queue. Submissions are numbered, and a timeline semaphore counts those finished.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "runtime/device/vulkan/api.h"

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

// Makes the next dispatch wait for earlier ones, and with `andCopies` for earlier copies too.
void recordDispatchBarrier(const LogicalDevice& device, VkCommandBuffer buffer, bool andCopies);
// Makes all earlier commands finish, and their writes visible to later commands and to the host.
void recordFullBarrier(const LogicalDevice& device, VkCommandBuffer buffer);

// Once the device is lost, every call fails at once.
class Queue : public Resource {
 public:
  // Runs its argument while nobody else submits to the queue.
  using Turn = std::function<void(const std::function<void()>&)>;

  // `turn` may be empty. After `patience` with no submit finished, the device counts as lost.
  Queue(const LogicalDevice& device, std::uint32_t family, std::uint32_t index, Turn turn,
        std::uint64_t patienceSeconds);
  ~Queue() override;

  // Each returns the submission's number.
  std::uint64_t submit(VkCommandBuffer buffer);
  // Puts a full barrier on either side of the commands.
  std::uint64_t submit(const std::function<void(VkCommandBuffer)>& commands);

  [[nodiscard]] std::uint64_t submitted();
  [[nodiscard]] std::uint64_t finished();
  void wait(std::uint64_t number);

 private:
  struct Used {
    VkCommandBuffer buffer;
    std::uint64_t number;
  };

  std::uint64_t submitLocked(VkCommandBuffer buffer);
  // Runs a call that returns a VkResult, unless the device is lost, and notes if it then is.
  template <typename Call>
  VkResult attempt(const char* action, Call call);

  const LogicalDevice& device_;
  VkQueue queue_ = VK_NULL_HANDLE;
  Turn turn_;
  std::uint64_t patienceSeconds_;
  std::atomic<bool> isLost_ = false;
  Owned<VkSemaphore, &LogicalDevice::vkDestroySemaphore> timeline_;
  std::mutex mutex_;
  CommandPool pool_;
  std::deque<Used> used_;  // the oldest first
  std::uint64_t submitted_ = 0;
};

}  // namespace kvx::runtime::vulkan

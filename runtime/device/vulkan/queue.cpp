#include "runtime/device/vulkan/queue.h"

#include <algorithm>
#include <utility>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

// A host that gets this many submits ahead of the device waits, as CUDA makes it do. Each holds a
// command buffer, whose memory a driver keeps for as long as the pool lives.
constexpr std::size_t kMostInFlight = 1024;

}  // namespace

CommandPool::CommandPool(const LogicalDevice& device, std::uint32_t family)
    : device_(device), pool_(device) {
  const VkCommandPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = family};
  pool_.create(device.vkCreateCommandPool, info, "create a command pool");
}

VkCommandBuffer CommandPool::allocate() const {
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool_.get(),
                                         .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                         .commandBufferCount = 1};
  VkCommandBuffer buffer = VK_NULL_HANDLE;
  check(device_.vkAllocateCommandBuffers(device_.handle, &info, &buffer), "make a command buffer");
  return buffer;
}

void CommandPool::record(VkCommandBuffer buffer,
                         const std::function<void(VkCommandBuffer)>& commands) const {
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(device_.vkBeginCommandBuffer(buffer, &info), "record commands");
  commands(buffer);
  check(device_.vkEndCommandBuffer(buffer), "record commands");
}

void recordDispatchBarrier(const LogicalDevice& device, VkCommandBuffer buffer, bool andCopies) {
  VkPipelineStageFlags before = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
  VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                          .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                          .dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
  if (andCopies) {
    before |= VK_PIPELINE_STAGE_TRANSFER_BIT;
    barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
  }
  device.vkCmdPipelineBarrier(buffer, before, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, 0, 1, &barrier,
                              0, nullptr, 0, nullptr);
}

void recordFullBarrier(const LogicalDevice& device, VkCommandBuffer buffer) {
  constexpr VkPipelineStageFlags kStages =
      VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
  constexpr VkAccessFlags kReads =
      VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT;
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = kWrites,
                                .dstAccessMask = kWrites | kReads};
  device.vkCmdPipelineBarrier(buffer, kStages, kStages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                              0, nullptr, 0, nullptr);
}

template <typename Call>
VkResult Queue::attempt(const char* action, Call call) {
  const VkResult result = isLost_ ? VK_ERROR_DEVICE_LOST : call();
  if (result == VK_ERROR_DEVICE_LOST) isLost_ = true;
  if (result != VK_TIMEOUT) check(result, action);
  return result;
}

Queue::Queue(const LogicalDevice& device, std::uint32_t family, std::uint32_t index, Turn turn,
             std::uint64_t patienceSeconds)
    : device_(device),
      turn_(turn ? std::move(turn) : [](const std::function<void()>& call) { call(); }),
      patienceSeconds_(patienceSeconds),
      timeline_(device),
      pool_(device, family) {
  device.vkGetDeviceQueue(device.handle, family, index, &queue_);
  const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  timeline_.create(device.vkCreateSemaphore, info, "create a semaphore");
}

Queue::~Queue() {
  static_cast<void>(guarded([&] { wait(submitted_); }));
}

std::uint64_t Queue::submitLocked(VkCommandBuffer buffer) {
  const std::uint64_t number = submitted_ + 1;
  const VkTimelineSemaphoreSubmitInfo timeline{
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .signalSemaphoreValueCount = 1,
      .pSignalSemaphoreValues = &number};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &timeline,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &buffer,
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &timeline_.get()};
  attempt("submit work", [&] {
    VkResult result = VK_SUCCESS;
    const auto call = [&] { result = device_.vkQueueSubmit(queue_, 1, &info, VK_NULL_HANDLE); };
    turn_(std::ref(call));  // a copy would allocate
    return result;
  });
  return submitted_ = number;
}

std::uint64_t Queue::submit(VkCommandBuffer buffer) {
  const std::scoped_lock lock(mutex_);
  return submitLocked(buffer);
}

// One step can be several submits, and those that were made cannot be taken back. So none may fail
// with KVX_OUT_OF_MEMORY, which tells the caller that nothing has changed.
std::uint64_t Queue::submit(const std::function<void(VkCommandBuffer)>& commands) {
  const std::scoped_lock lock(mutex_);
  try {
    if (used_.size() >= kMostInFlight) wait(used_.front().number);
    if (used_.empty() || used_.front().number > finished()) {
      used_.push_back({pool_.allocate(), 0});
    } else {
      used_.push_back(used_.front());
      used_.pop_front();
    }
  } catch (const std::exception&) {
    if (used_.empty()) throw;
    wait(used_.front().number);
    std::ranges::rotate(used_, used_.begin() + 1);
  }
  try {
    pool_.record(used_.back().buffer, [&](VkCommandBuffer buffer) {
      // The first barrier waits for an engine's work on the same queue.
      recordFullBarrier(device_, buffer);
      commands(buffer);
      recordFullBarrier(device_, buffer);
    });
    return used_.back().number = submitLocked(used_.back().buffer);
  } catch (const Error& error) {
    fail(KVX_DEVICE_ERROR, error.what());
  }
}

std::uint64_t Queue::submitted() {
  const std::scoped_lock lock(mutex_);
  return submitted_;
}

std::uint64_t Queue::finished() {
  std::uint64_t number = 0;
  attempt("finish earlier work", [&] {
    const VkResult result =
        device_.vkGetSemaphoreCounterValue(device_.handle, timeline_.get(), &number);
    // Some drivers wake the waiters of a lost device by signalling the largest value.
    return number == UINT64_MAX ? VK_ERROR_DEVICE_LOST : result;
  });
  return number;
}

void Queue::wait(std::uint64_t number) {
  constexpr std::uint64_t kSecond = 1'000'000'000;
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &timeline_.get(),
                                 .pValues = &number};
  std::uint64_t stalledSeconds = 0;
  for (std::uint64_t reached = finished(); reached < number;) {
    const VkResult result = attempt("finish its work", [&] {
      return device_.vkWaitSemaphores(device_.handle, &info, kSecond);
    });
    const std::uint64_t before = std::exchange(reached, finished());
    if (result == VK_SUCCESS) return;
    stalledSeconds = reached == before ? stalledSeconds + 1 : 0;
    if (stalledSeconds >= patienceSeconds_) {
      isLost_ = device_.isAbandoned = true;
      fail(KVX_DEVICE_ERROR,
           "Vulkan could not finish its work: the device was lost, as it has "
           "finished nothing for ",
           stalledSeconds, " s");
    }
  }
}

}  // namespace kvx::runtime::vulkan

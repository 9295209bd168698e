#include "runtime/device/vulkan/recording.h"

#include <array>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

constexpr std::uint32_t kStamps = 2;
// An integrated GPU can take seconds over a benchmark's steps, and also drives the display. On a
// discrete one they are so short that the gaps between submits would show in the time.
constexpr std::uint32_t kIntegratedCommands = 16;

}  // namespace

TimedRecording::TimedRecording(const LogicalDevice& device, const PhysicalDevice& physical,
                               Queue& queue, std::uint32_t family)
    : device_(device),
      physical_(physical),
      queue_(queue),
      timestampBits_(physical.queueFamilies.at(family).timestampValidBits),
      stamps_(device),
      pool_(device, family) {
  if (timestampBits_ == 0) {
    fail(KVX_INCOMPATIBLE, physical.capabilities.name, " cannot time its work");
  }
  const VkQueryPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                   .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                   .queryCount = kStamps};
  stamps_.create(device.vkCreateQueryPool, info, "create a query pool");
  begin();
  device.vkCmdResetQueryPool(buffers_.back(), stamps_.get(), 0, kStamps);
  device.vkCmdWriteTimestamp(buffers_.back(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(),
                             0);
}

void TimedRecording::begin() {
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(device_.vkBeginCommandBuffer(buffers_.emplace_back(pool_.allocate()), &info),
        "record commands");
  commands_ = 0;
}

void TimedRecording::end() {
  check(device_.vkEndCommandBuffer(buffers_.back()), "record commands");
}

VkCommandBuffer TimedRecording::next() {
  if (!physical_.isDiscrete && commands_ == kIntegratedCommands) {
    end();
    begin();
  }
  ++commands_;
  return buffers_.back();
}

void TimedRecording::finish() {
  device_.vkCmdWriteTimestamp(buffers_.back(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(),
                              1);
  recordFullBarrier(device_, buffers_.back());
  end();
}

double TimedRecording::replay() {
  std::uint64_t last = 0;
  for (VkCommandBuffer buffer : buffers_) last = queue_.submit(buffer);
  queue_.wait(last);
  std::array<std::uint64_t, kStamps> ticks{};
  check(device_.vkGetQueryPoolResults(device_.handle, stamps_.get(), 0, kStamps, sizeof ticks,
                                      ticks.data(), sizeof ticks[0],
                                      VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "read timestamps");
  const std::uint64_t elapsed = (ticks[1] - ticks[0]) & UINT64_MAX >> (64 - timestampBits_);
  return static_cast<double>(elapsed) * physical_.nanosecondsPerTick * 1e-3;
}

}  // namespace kvx::runtime::vulkan

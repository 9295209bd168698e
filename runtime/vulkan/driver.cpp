// The default stream is the device's queue; any other is a command buffer that is being recorded.
#include "runtime/driver.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "runtime/error.h"
#include "runtime/vulkan/memory.h"
#include "runtime/vulkan/queue.h"

namespace kvx::runtime::vulkan {
namespace {

constexpr std::uint32_t kPushConstantBytes = 128;  // the least that any device has
static_assert(sizeof(kvx_abi_step_args) <= kPushConstantBytes);
constexpr std::size_t kTransferBytes = 32 << 20;

// The command buffer that this thread is recording for Driver::record, if any.
thread_local VkCommandBuffer recording = VK_NULL_HANDLE;

struct VulkanKernel : Kernel {
  explicit VulkanKernel(const LogicalDevice& device) : pipeline(device) {}

  Owned<VkPipeline, &LogicalDevice::vkDestroyPipeline> pipeline;
};

class VulkanEvent : public Event {
 public:
  explicit VulkanEvent(Queue& queue) : queue_(queue) {}

  void record(kvx_stream /*stream*/) override { number_ = queue_.submitted(); }
  bool done() override { return queue_.finished() >= number_; }
  void wait() override { queue_.wait(number_); }

 private:
  Queue& queue_;
  std::uint64_t number_ = 0;
};

class VulkanRecording : public Recording {
 public:
  VulkanRecording(const LogicalDevice& device, const PhysicalDevice& physical, Queue& queue,
                  const std::function<void(kvx_stream)>& launches)
      : device_(device),
        physical_(physical),
        queue_(queue),
        stamps_(device),
        pool_(device, physical.queueFamily),
        buffer_(pool_.allocate()) {
    if (physical.timestampBits == 0) {
      fail(KVX_INCOMPATIBLE, physical.properties.name, " cannot time its work");
    }
    const VkQueryPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                     .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                     .queryCount = kStamps};
    stamps_.create(device.vkCreateQueryPool, info, "create a query pool");
    pool_.record(buffer_, [&](VkCommandBuffer buffer) {
      device.vkCmdResetQueryPool(buffer, stamps_.get(), 0, kStamps);
      device.vkCmdWriteTimestamp(buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(), 0);
      recording = buffer;
      try {
        launches(buffer);
      } catch (...) {
        recording = VK_NULL_HANDLE;
        throw;
      }
      recording = VK_NULL_HANDLE;
      device.vkCmdWriteTimestamp(buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_.get(), 1);
    });
  }

  double replay() override {
    queue_.wait(queue_.submit(buffer_));
    std::array<std::uint64_t, kStamps> ticks{};
    check(device_.vkGetQueryPoolResults(device_.handle, stamps_.get(), 0, kStamps, sizeof ticks,
                                        ticks.data(), sizeof ticks[0],
                                        VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read timestamps");
    const std::uint64_t elapsed =
        (ticks[1] - ticks[0]) & UINT64_MAX >> (64 - physical_.timestampBits);
    return static_cast<double>(elapsed) * physical_.nanosecondsPerTick * 1e-3;
  }

 private:
  static constexpr std::uint32_t kStamps = 2;

  const LogicalDevice& device_;
  const PhysicalDevice& physical_;
  Queue& queue_;
  Owned<VkQueryPool, &LogicalDevice::vkDestroyQueryPool> stamps_;
  CommandPool pool_;
  VkCommandBuffer buffer_;
};

class VulkanDriver : public Driver {
 public:
  explicit VulkanDriver(unsigned index)
      : physical_(findPhysicalDevice(instance_, index)),
        device_(instance_, createDevice(instance_, physical_)),
        allocator_(device_, physical_),
        layout_(device_),
        queue_(device_, physical_.queueFamily) {
    properties_ = physical_.properties;
    const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushConstantBytes};
    const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &range};
    layout_.create(device_.vkCreatePipelineLayout, info, "create a pipeline layout");
  }

  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory) override {
    return allocator_.allocate(bytes, memory);
  }

  std::uint64_t freeBytes() override { return allocator_.freeBytes(); }

  std::string pointerProblem(Address address, std::size_t bytes) override {
    const std::optional<Allocator::Location> location = allocator_.locate(address);
    if (!location) {
      return concat("does not point to memory from kvx_device_allocate on ", properties_.id);
    }
    if (bytes <= location->bytesLeft) return {};
    return concat("spans ", bytes, " bytes, but its allocation ends after ", location->bytesLeft);
  }

  void upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) override {
    inParts(bytes, [&](const Buffer& staging, std::size_t offset, std::size_t size) {
      std::memcpy(staging.host(), static_cast<const std::byte*>(from) + offset, size);
      copy(to + offset, staging.address(), size, stream);
      wait(stream);
    });
  }

  void download(void* to, Address from, std::size_t bytes, kvx_stream stream) override {
    inParts(bytes, [&](const Buffer& staging, std::size_t offset, std::size_t size) {
      copy(staging.address(), from + offset, size, stream);
      wait(stream);
      std::memcpy(static_cast<std::byte*>(to) + offset, staging.host(), size);
    });
  }

  void copy(Address to, Address from, std::size_t bytes, kvx_stream stream) override {
    const Allocator::Location source = allocator_.locate(from).value();
    const Allocator::Location destination = allocator_.locate(to).value();
    const VkBufferCopy region{source.offset, destination.offset, bytes};
    enqueue(stream, [&](VkCommandBuffer buffer) {
      device_.vkCmdCopyBuffer(buffer, source.buffer, destination.buffer, 1, &region);
    });
  }

  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override {
    return kernel.target == properties_.target && kernel.binary.data ? 1 : 0;
  }

  std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) override {
    const std::string action = concat("load kernel ", kernel.entry);
    Owned<VkShaderModule, &LogicalDevice::vkDestroyShaderModule> module(device_);
    const VkShaderModuleCreateInfo code{
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
        .codeSize = kernel.binary.bytes,
        .pCode = static_cast<const std::uint32_t*>(kernel.binary.data)};
    module.create(device_.vkCreateShaderModule, code, action.c_str());
    const VkComputePipelineCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module.get(),
                  .pName = kernel.entry},
        .layout = layout_.get()};
    auto loaded = std::make_unique<VulkanKernel>(device_);
    const auto createOne = [&](VkDevice device, auto... rest) {
      return device_.vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, rest...);
    };
    loaded->pipeline.create(createOne, info, action.c_str());
    return loaded;
  }

  std::unique_ptr<Event> createEvent() override { return std::make_unique<VulkanEvent>(queue_); }

  void wait(kvx_stream stream) override {
    if (isCapturing(stream)) fail(KVX_INVALID_STATE, "cannot wait for work that is being recorded");
    waitForAllStreams();
  }

  void waitForAllStreams() override { queue_.wait(queue_.submitted()); }

  bool isCapturing(kvx_stream stream) override {
    require(!stream || stream == recording, "stream must be NULL on ", properties_.id);
    return stream != nullptr;
  }

  std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) override {
    return std::make_unique<VulkanRecording>(device_, physical_, queue_, launches);
  }

 protected:
  void launchBytes(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
                   kvx_stream stream) override {
    enqueue(stream, [&](VkCommandBuffer buffer) {
      device_.vkCmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE,
                                static_cast<const VulkanKernel&>(kernel).pipeline.get());
      device_.vkCmdPushConstants(buffer, layout_.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                 arguments.size(), arguments.data());
      device_.vkCmdDispatch(buffer, blocks, 1, 1);
    });
  }

 private:
  // Calls `part(staging, offset, size)` until `bytes` are covered.
  template <typename Part>
  void inParts(std::size_t bytes, Part part) {
    if (bytes == 0) return;
    const std::unique_ptr<Buffer> staging = allocate(
        std::min({bytes, kTransferBytes, properties_.maxAllocationBytes}), Memory::HostVisible);
    for (std::size_t offset = 0; offset < bytes; offset += staging->bytes()) {
      part(*staging, offset, std::min(staging->bytes(), bytes - offset));
    }
  }

  template <typename Command>
  void enqueue(kvx_stream stream, Command command) {
    const auto commands = [&](VkCommandBuffer buffer) {
      command(buffer);
      recordBarrier(device_, buffer);
    };
    if (isCapturing(stream)) {
      commands(recording);
    } else {
      queue_.submit(std::ref(commands));
    }
  }

  Instance instance_;
  PhysicalDevice physical_;
  LogicalDevice device_;
  Allocator allocator_;
  Owned<VkPipelineLayout, &LogicalDevice::vkDestroyPipelineLayout> layout_;
  Queue queue_;
};

}  // namespace
}  // namespace kvx::runtime::vulkan

std::shared_ptr<kvx::runtime::Driver> kvx::runtime::openVulkanDriver(unsigned index) {
  return std::make_shared<vulkan::VulkanDriver>(index);
}

#include "runtime/device/vulkan/driver.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "runtime/device/vulkan/recording.h"
#include "runtime/device/vulkan/self_check.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

constexpr std::size_t kTransferBytes = 32 << 20;
constexpr std::size_t kSmallestTransferBytes = 64 << 10;

// What this thread is recording for Driver::record, if anything. The recording's address serves as
// its kvx_stream.
thread_local TimedRecording* recording = nullptr;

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

std::uint32_t narrow(std::uint64_t limit) { return std::min<std::uint64_t>(limit, UINT32_MAX); }

VkCommandBuffer bufferOf(kvx_stream stream) {
  return stream == recording ? recording->next() : static_cast<VkCommandBuffer>(stream);
}

}  // namespace

VulkanDriver::VulkanDriver(Opening opening)
    : instance_(std::move(opening.instance)),
      physical_(std::move(opening.physical)),
      device_(*instance_, opening.device),
      queueFamily_(opening.queueFamily),
      allocator_(device_, physical_),
      pipelines_(device_, physical_, std::move(opening.pipelineFolder)),
      queue_(device_, queueFamily_, opening.queueIndex, std::move(opening.turn),
             capabilities().maxSubmitSeconds) {
  const Capabilities& can = capabilities();
  properties_ = {.id = concat("vulkan:", physical_.index),
                 .name = can.name,
                 .driverVersion = physical_.driverVersion,
                 .tensors = {kDLVulkan, static_cast<std::int32_t>(physical_.index)},
                 .isCpu = physical_.capabilities.isCpu,
                 .computeUnits = physical_.computeUnits,
                 .maxBlocks = narrow(can.maxComputeWorkGroupCount),
                 .maxThreads = narrow(can.maxComputeWorkGroupInvocations),
                 .maxSharedBytes = narrow(can.maxComputeSharedMemorySize),
                 .maxAllocationBytes = allocator_.maxBytes(),
                 .maxSlabBytes = can.maxStorageBufferRange,
                 .maxLaunchWork = can.maxSubmitWork};
  choosePaths();
}

void VulkanDriver::choosePaths() {
  runSelfChecks(*this, physical_.capabilities);
  for (const PathTarget& target : rankPaths(capabilities())) {
    const DeviceProperties::Offer& offer =
        properties_.offers.emplace_back(target.name(), obstacleTo(target, capabilities()));
    if (properties_.target.empty() && offer.obstacle.empty()) properties_.target = offer.target;
  }
}

std::unique_ptr<Buffer> VulkanDriver::allocate(std::size_t bytes, Memory memory) {
  return allocator_.allocate(bytes, memory);
}

std::string VulkanDriver::pointerProblem(Address address, std::size_t bytes) {
  const std::optional<Allocator::Location> location = allocator_.locate(address);
  if (!location) {
    return concat("does not point to memory from kvx_device_allocate",
                  isBorrowed() ? " or kvx_vulkan_buffer_register" : "", " on ", properties_.id);
  }
  if (bytes <= location->bytesLeft) return {};
  return concat("spans ", bytes, " bytes, but its allocation ends after ", location->bytesLeft);
}

std::unique_ptr<Buffer> VulkanDriver::takeStaging(std::size_t bytes) {
  const std::size_t wanted =
      std::min(std::bit_ceil(std::clamp(bytes, kSmallestTransferBytes, kTransferBytes)),
               allocator_.maxBytes());
  {
    const std::scoped_lock lock(stagingMutex_);
    std::unique_ptr<Buffer> spare = std::move(spareStaging_);
    if (spare && spare->bytes() >= wanted) return spare;
  }
  for (std::size_t size = wanted;; size /= 2) {
    try {
      return allocate(size, Memory::HostVisible);
    } catch (const Error& error) {
      if (error.status() != KVX_OUT_OF_MEMORY || size <= kSmallestTransferBytes) throw;
    }
  }
}

template <typename Part>
void VulkanDriver::inParts(std::size_t bytes, Part part) {
  std::unique_ptr<Buffer> staging = takeStaging(bytes);
  for (std::size_t offset = 0; offset < bytes; offset += staging->bytes()) {
    part(*staging, offset, std::min(staging->bytes(), bytes - offset));
  }
  const std::scoped_lock lock(stagingMutex_);
  spareStaging_ = std::move(staging);
}

void VulkanDriver::upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) {
  if (bytes == 0) return;
  if (std::byte* mapped = allocator_.locate(to).value().host) {
    wait(stream);
    std::memcpy(mapped, from, bytes);
    return;
  }
  inParts(bytes, [&](const Buffer& staging, std::size_t offset, std::size_t size) {
    std::memcpy(staging.host(), static_cast<const std::byte*>(from) + offset, size);
    copy(to + offset, staging.address(), size, stream);
    wait(stream);
  });
}

void VulkanDriver::download(void* to, Address from, std::size_t bytes, kvx_stream stream) {
  if (bytes == 0) return;
  if (const std::byte* mapped = allocator_.locate(from).value().host) {
    wait(stream);
    std::memcpy(to, mapped, bytes);
    return;
  }
  inParts(bytes, [&](const Buffer& staging, std::size_t offset, std::size_t size) {
    copy(staging.address(), from + offset, size, stream);
    wait(stream);
    std::memcpy(static_cast<std::byte*>(to) + offset, staging.host(), size);
  });
}

void VulkanDriver::copy(Address to, Address from, std::size_t bytes, kvx_stream stream) {
  const Allocator::Location source = allocator_.locate(from).value();
  const Allocator::Location destination = allocator_.locate(to).value();
  const VkBufferCopy region{source.offset, destination.offset, bytes};
  const auto command = [&](VkCommandBuffer buffer) {
    device_.vkCmdCopyBuffer(buffer, source.buffer, destination.buffer, 1, &region);
  };
  if (!isCapturing(stream)) {
    queue_.submit(std::ref(command));
    return;
  }
  VkCommandBuffer buffer = bufferOf(stream);
  recordFullBarrier(device_, buffer);
  command(buffer);
  recordFullBarrier(device_, buffer);
}

void VulkanDriver::launchBytes(const Kernel& kernel, std::uint32_t blocks,
                               std::span<const std::byte> arguments, kvx_stream stream) {
  const auto command = [&](VkCommandBuffer buffer) {
    pipelines_.dispatch(buffer, kernel, blocks, arguments);
  };
  if (!isCapturing(stream)) {
    queue_.submit(std::ref(command));
    return;
  }
  VkCommandBuffer buffer = bufferOf(stream);
  // kvx's own copies are followed by a barrier already; an engine's may not be.
  recordDispatchBarrier(device_, buffer, /*andCopies=*/stream != recording);
  command(buffer);
}

int VulkanDriver::suitability(const kvx_abi_kernel& kernel) const {
  const std::optional<PathTarget> target = PathTarget::named(kernel.target);
  if (!target || !kernel.binary.data || !obstacleTo(*target, capabilities()).empty()) return 0;
  const std::vector<PathTarget> ranked = rankPaths(capabilities());
  const auto ofPath = std::ranges::find(ranked, target->path, &PathTarget::path);
  return 2 * static_cast<int>(ranked.end() - ofPath) + (*ofPath == *target ? 1 : 0);
}

std::string VulkanDriver::obstacle(const kvx_abi_kernel& kernel) const {
  if (kernel.argument_bytes > physical_.maxPushConstantBytes) {
    return concat("it has ", physical_.maxPushConstantBytes, " bytes of push constants, and ",
                  kernel.entry, " needs ", kernel.argument_bytes);
  }
  if (const std::uint64_t lanes = lanesNeededBy(kernel);
      lanes > 0 && kernel.threads > lanes * physical_.maxSubgroupsInBlock) {
    return concat("a workgroup has at most ", physical_.maxSubgroupsInBlock, " subgroups, and ",
                  kernel.entry, " needs ", kernel.threads / lanes);
  }
  return usesBfloat16(kernel.binary) ? obstacleToBfloat16(capabilities()) : "";
}

std::unique_ptr<Kernel> VulkanDriver::load(const kvx_abi_kernel& kernel) {
  return pipelines_.load(kernel);
}

std::unique_ptr<Event> VulkanDriver::createEvent() { return std::make_unique<VulkanEvent>(queue_); }

void VulkanDriver::wait(kvx_stream stream) {
  if (isCapturing(stream)) fail(KVX_INVALID_STATE, "cannot wait for work that is being recorded");
  waitForAllStreams();
}

void VulkanDriver::waitForAllStreams() {
  // An empty submit ends after whatever the engine has put on the queue.
  queue_.wait(isBorrowed() ? queue_.submit([](VkCommandBuffer) {}) : queue_.submitted());
}

bool VulkanDriver::isCapturing(kvx_stream stream) {
  require(!stream || stream == recording || isBorrowed(), "stream must be NULL on ", properties_.id,
          ", which was not opened with kvx_vulkan_device_open");
  return stream != nullptr;
}

bool VulkanDriver::mayBeReplayed(kvx_stream stream) {
  if (!isCapturing(stream)) return false;
  const std::scoped_lock lock(reusableMutex_);
  return stream == recording || reusable_.contains(stream);
}

void VulkanDriver::setReusable(VkCommandBuffer buffer, bool reusable) {
  const std::scoped_lock lock(reusableMutex_);
  if (reusable) {
    reusable_.insert(buffer);
  } else {
    reusable_.erase(buffer);
  }
}

std::unique_ptr<Recording> VulkanDriver::record(const std::function<void(kvx_stream)>& launches) {
  auto recorded = std::make_unique<TimedRecording>(device_, physical_, queue_, queueFamily_);
  recording = recorded.get();
  try {
    launches(recording);
  } catch (...) {
    recording = nullptr;
    throw;
  }
  recording = nullptr;
  recorded->finish();
  return recorded;
}

}  // namespace kvx::runtime::vulkan

std::shared_ptr<kvx::runtime::Driver> kvx::runtime::openVulkanDriver(unsigned index) {
  vulkan::Opening opening{std::make_unique<vulkan::Instance>()};
  opening.physical = findPhysicalDevice(*opening.instance, index);
  opening.queueFamily = firstComputeFamily(opening.physical);
  opening.device = createDevice(*opening.instance, opening.physical);
  return std::make_shared<vulkan::VulkanDriver>(std::move(opening));
}

// The default kvx_stream is the device's queue. Any other is a timed recording or, on an engine's
// device, one of its command buffers.
#pragma once

#include <set>

#include "runtime/device/driver.h"
#include "runtime/device/vulkan/memory.h"
#include "runtime/device/vulkan/pipelines.h"
#include "runtime/device/vulkan/queue.h"

namespace kvx::runtime::vulkan {

struct Opening {
  std::unique_ptr<Instance> instance;  // borrowed if the device is
  PhysicalDevice physical;
  VkDevice device = VK_NULL_HANDLE;
  std::uint32_t queueFamily = 0;
  std::uint32_t queueIndex = 0;
  Queue::Turn turn;
  std::filesystem::path pipelineFolder = defaultPipelineFolder();
};

class VulkanDriver : public Driver {
 public:
  explicit VulkanDriver(Opening opening);

  [[nodiscard]] const Capabilities& capabilities() const { return physical_.capabilities; }
  [[nodiscard]] bool isBorrowed() const { return !instance_->isOwned; }
  Allocator& allocator() { return allocator_; }
  void setReusable(VkCommandBuffer buffer, bool reusable);

  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory) override;
  std::uint64_t freeBytes() override { return allocator_.freeBytes(); }
  std::string pointerProblem(Address address, std::size_t bytes) override;
  void upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) override;
  void download(void* to, Address from, std::size_t bytes, kvx_stream stream) override;
  void copy(Address to, Address from, std::size_t bytes, kvx_stream stream) override;

  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override;
  [[nodiscard]] std::string obstacle(const kvx_abi_kernel& kernel) const override;
  std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) override;

  std::unique_ptr<Event> createEvent() override;
  void wait(kvx_stream stream) override;
  void waitForAllStreams() override;
  bool isCapturing(kvx_stream stream) override;
  bool mayBeReplayed(kvx_stream stream) override;
  std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) override;

 protected:
  void launchBytes(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
                   kvx_stream stream) override;

 private:
  void choosePaths();
  // For a transfer of `bytes`, though it may be smaller.
  std::unique_ptr<Buffer> takeStaging(std::size_t bytes);
  // Calls `part(staging, offset, size)` until `bytes` are covered.
  template <typename Part>
  void inParts(std::size_t bytes, Part part);

  std::unique_ptr<Instance> instance_;
  PhysicalDevice physical_;
  LogicalDevice device_;
  std::uint32_t queueFamily_;
  Allocator allocator_;
  // Kept from the last transfer, since pinning memory takes longer than most copies.
  std::mutex stagingMutex_;
  std::unique_ptr<Buffer> spareStaging_;
  Pipelines pipelines_;
  Queue queue_;
  std::mutex reusableMutex_;
  std::set<kvx_stream> reusable_;
};

}  // namespace kvx::runtime::vulkan

// What the runtime needs of a device. A driver may be used from several threads, throws
// runtime::Error on failure, and must outlive everything that it makes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "abi/kernel_abi.h"
#include "kvx/kvx.h"

namespace kvx::runtime {

using Address = std::uint64_t;

inline constexpr std::size_t kBufferAlignment = 256;

// The base of whatever owns a device's resource.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

enum class Memory : std::uint8_t {
  Device,
  HostVisible,  // coherent, and addressable by kernels
};

// The device must have finished with a buffer or a kernel before it is destroyed.
class Buffer : public Resource {
 public:
  [[nodiscard]] Address address() const { return address_; }
  [[nodiscard]] std::byte* host() const { return host_; }  // null unless host-visible
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 protected:
  Address address_ = 0;
  std::byte* host_ = nullptr;
  std::size_t bytes_ = 0;
};

class Kernel : public Resource {};

// Marks the work queued on a kvx_stream so far. An event that was never recorded is done.
class Event : public Resource {
 public:
  virtual void record(kvx_stream stream) = 0;
  [[nodiscard]] virtual bool done() = 0;
  virtual void wait() = 0;
};

// Launches that were recorded once, and not yet run: a CUDA graph or a Vulkan command buffer.
class Recording : public Resource {
 public:
  // Runs them after the default stream's work and waits. Returns the device's time in microseconds.
  virtual double replay() = 0;
};

struct DeviceProperties {
  struct Offer {
    std::string target;
    std::string obstacle;  // empty if the device can run it
  };

  std::string id;      // "cuda:0"
  std::string name;    // "NVIDIA H200"
  std::string target;  // "sm_90"
  std::string driverVersion;
  DLDevice tensors{};
  bool isCpu = false;
  std::uint32_t computeUnits = 1;
  std::uint32_t maxBlocks = 0;
  std::uint32_t maxThreads = 0;
  std::uint32_t maxSharedBytes = 0;
  std::uint64_t maxAllocationBytes = 0;
  std::uint64_t cacheBytes = 0;  // of L2; 0 if unknown
  std::uint64_t maxSlabBytes = UINT64_MAX;
  std::uint64_t maxLaunchWork = UINT64_MAX;  // see slices.h
  std::vector<Offer> offers;  // where a backend has several paths: all of them, the best first
};

class Driver : public Resource {
 public:
  [[nodiscard]] const DeviceProperties& properties() const { return properties_; }

  virtual std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory) = 0;
  virtual std::uint64_t freeBytes() = 0;
  // Empty if kernels can use these bytes; else why not, as in "is in host memory".
  virtual std::string pointerProblem(Address address, std::size_t bytes) = 0;
  // Both follow earlier work on `stream`, and wait.
  virtual void upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) = 0;
  virtual void download(void* to, Address from, std::size_t bytes, kvx_stream stream) = 0;
  // Within the device. Does not wait, and can be recorded.
  virtual void copy(Address to, Address from, std::size_t bytes, kvx_stream stream) = 0;

  // How well the kernel's target suits this device: 0 if it cannot run, and higher is better.
  [[nodiscard]] virtual int suitability(const kvx_abi_kernel& kernel) const = 0;
  // Why the kernel cannot run although its target suits the device; empty if it can.
  [[nodiscard]] virtual std::string obstacle(const kvx_abi_kernel& /*kernel*/) const { return {}; }
  virtual std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) = 0;
  // Runs after the earlier work on `stream`. `arguments` is one of kernel_abi.h's structs, of
  // which the kernel takes the first `bytes`.
  template <typename Arguments>
  void launch(const Kernel& kernel, std::uint32_t blocks, const Arguments& arguments,
              kvx_stream stream, std::size_t bytes = sizeof(Arguments)) {
    launchBytes(kernel, blocks, std::as_bytes(std::span(&arguments, 1)).first(bytes), stream);
  }

  virtual std::unique_ptr<Event> createEvent() = 0;
  virtual void wait(kvx_stream stream) = 0;
  virtual void waitForAllStreams() = 0;

  // Whether launches on `stream` are being recorded, not run.
  virtual bool isCapturing(kvx_stream stream) = 0;
  // Whether they may then run any number of times, under later plans too.
  virtual bool mayBeReplayed(kvx_stream stream) { return isCapturing(stream); }
  // `launches` may only step, append, launch and copy, on the kvx_stream that it is given.
  virtual std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) = 0;

 protected:
  virtual void launchBytes(const Kernel& kernel, std::uint32_t blocks,
                           std::span<const std::byte> arguments, kvx_stream stream) = 0;

  DeviceProperties properties_;
};

// Both fail with KVX_NOT_FOUND if there is no such device.
std::shared_ptr<Driver> openCudaDriver(unsigned index);
std::shared_ptr<Driver> openVulkanDriver(unsigned index);

}  // namespace kvx::runtime

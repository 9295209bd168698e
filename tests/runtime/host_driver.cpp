#include "tests/runtime/host_driver.h"

#include <cstring>

#include "runtime/error.h"
#include "support/arithmetic.h"
#include "tests/runtime/stamp_kernels.h"

namespace kvx::runtime {
namespace {

struct HostKernel : Kernel {
  explicit HostKernel(const kvx_abi_kernel& kernel) : abi(kernel) {}
  kvx_abi_kernel abi;
};

}  // namespace

class HostDriver::HostBuffer : public Buffer {
 public:
  HostBuffer(HostDriver& driver, std::size_t bytes)
      : driver_(driver), storage_(bytes + kBufferAlignment, std::byte{0xff}) {
    address_ = roundUp(reinterpret_cast<Address>(storage_.data()), kBufferAlignment);
    host_ = reinterpret_cast<std::byte*>(address_);
    bytes_ = bytes;
    driver.live_[address_] = bytes;
  }
  ~HostBuffer() override { driver_.live_.erase(address_); }

 private:
  HostDriver& driver_;
  std::vector<std::byte> storage_;
};

class HostDriver::HostEvent : public Event {
 public:
  explicit HostEvent(HostDriver& driver) : driver_(driver) {}

  void record(kvx_stream /*stream*/) override { end_ = driver_.finished_ + driver_.queue_.size(); }
  bool done() override { return driver_.finished_ >= end_; }
  void wait() override { driver_.waitForAllStreams(); }

 private:
  HostDriver& driver_;
  std::size_t end_ = 0;
};

HostDriver::HostDriver() {
  properties_ = {.id = "host:0",
                 .name = "Host",
                 .target = "host",
                 .tensors = {kDLExtDev, 0},
                 .computeUnits = 2,
                 .maxBlocks = 1024,
                 .maxThreads = 1024,
                 .maxAllocationBytes = UINT64_MAX,
                 .maxSlabBytes = 64 << 10};
}

void* HostDriver::bytesAt(Address address, std::size_t bytes) {
  if (!pointerProblem(address, bytes).empty()) {
    fail(KVX_DEVICE_ERROR, "a kernel touched unallocated memory at ", address);
  }
  return reinterpret_cast<void*>(address);
}

void HostDriver::runOldest(std::size_t launches) {
  for (; launches > 0 && !queue_.empty(); --launches, ++finished_) {
    const Work work = std::move(queue_.front());
    queue_.pop_front();
    work();
  }
}

std::unique_ptr<Buffer> HostDriver::allocate(std::size_t bytes, Memory /*memory*/) {
  if (allocationsLeft == 0) fail(KVX_OUT_OF_MEMORY, "the host device is full");
  --allocationsLeft;
  return std::make_unique<HostBuffer>(*this, bytes);
}

std::string HostDriver::pointerProblem(Address address, std::size_t bytes) {
  const auto below = live_.lower_bound(address);
  const bool inside = below != live_.end() && address - below->first + bytes <= below->second;
  return inside ? "" : "is not allocated";
}

void HostDriver::upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) {
  wait(stream);
  std::memcpy(bytesAt(to, bytes), from, bytes);
}

void HostDriver::download(void* to, Address from, std::size_t bytes, kvx_stream stream) {
  wait(stream);
  std::memcpy(to, bytesAt(from, bytes), bytes);
}

void HostDriver::copy(Address to, Address from, std::size_t bytes, kvx_stream stream) {
  enqueue([=, this] { std::memcpy(bytesAt(to, bytes), bytesAt(from, bytes), bytes); }, stream);
}

int HostDriver::suitability(const kvx_abi_kernel& kernel) const {
  return kernel.target == properties_.target ? 1 : 0;
}

std::unique_ptr<Kernel> HostDriver::load(const kvx_abi_kernel& kernel) {
  return std::make_unique<HostKernel>(kernel);
}

std::unique_ptr<Event> HostDriver::createEvent() { return std::make_unique<HostEvent>(*this); }

void HostDriver::waitForAllStreams() {
  ++waits;
  runOldest(SIZE_MAX);
}

std::unique_ptr<Recording> HostDriver::record(const std::function<void(kvx_stream)>& /*launches*/) {
  fail(KVX_INCOMPATIBLE, "the host device cannot time its work");
}

void HostDriver::launchBytes(const Kernel& kernel, std::uint32_t blocks,
                             std::span<const std::byte> arguments, kvx_stream stream) {
  enqueue(
      [this, blocks, abi = static_cast<const HostKernel&>(kernel).abi,
       bytes = std::vector(arguments.begin(), arguments.end())] {
        runStampKernel(*this, abi, blocks, bytes.data());
      },
      stream);
}

void HostDriver::enqueue(Work work, kvx_stream stream) {
  if (stream) {
    static_cast<Graph*>(stream)->push_back(std::move(work));
  } else {
    queue_.push_back(std::move(work));
  }
}

}  // namespace kvx::runtime

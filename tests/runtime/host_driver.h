// A device in host memory. Like a GPU it runs its work late, and it throws when that work touches
// memory that is not allocated.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "runtime/device/driver.h"

namespace kvx::runtime {

class HostDriver : public Driver {
 public:
  using Work = std::function<void()>;
  // A stream other than NULL points to one of these, which captures its launches.
  using Graph = std::vector<Work>;

  HostDriver();

  template <typename T>
  T& at(Address address) {
    return *static_cast<T*>(bytesAt(address, sizeof(T)));
  }
  void* bytesAt(Address address, std::size_t bytes);

  void runOldest(std::size_t launches);
  void replay(const Graph& graph) { queue_.insert(queue_.end(), graph.begin(), graph.end()); }
  [[nodiscard]] std::size_t allocations() const { return live_.size(); }

  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory) override;
  std::uint64_t freeBytes() override { return UINT64_MAX; }
  std::string pointerProblem(Address address, std::size_t bytes) override;
  void upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) override;
  void download(void* to, Address from, std::size_t bytes, kvx_stream stream) override;
  void copy(Address to, Address from, std::size_t bytes, kvx_stream stream) override;
  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override;
  std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) override;
  std::unique_ptr<Event> createEvent() override;
  void wait(kvx_stream /*stream*/) override { waitForAllStreams(); }
  void waitForAllStreams() override;
  bool isCapturing(kvx_stream stream) override { return stream != nullptr; }
  std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) override;

  const kvx_abi_library* library = nullptr;  // whose step, append and read kernels are launched
  std::uint64_t allocationsLeft = UINT64_MAX;
  std::size_t waits = 0;
  std::string trail;  // of the launches that have run under a policy

 private:
  class HostBuffer;
  class HostEvent;

  void launchBytes(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
                   kvx_stream stream) override;
  void enqueue(Work work, kvx_stream stream);

  std::map<Address, std::size_t, std::greater<>> live_;
  std::deque<Work> queue_;
  std::size_t finished_ = 0;
};

}  // namespace kvx::runtime

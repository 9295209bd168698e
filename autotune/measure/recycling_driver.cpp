#include "autotune/measure/recycling_driver.h"

#include <map>
#include <optional>
#include <utility>

#include "runtime/api/internal.h"

namespace kvx::autotune {
namespace {

using namespace runtime;

// Of the memory that was free at first, at most this fraction is kept idle.
constexpr uint64_t kIdleDivisor = 10;

// For one thread.
class RecyclingDriver : public Driver {
 public:
  explicit RecyclingDriver(client::DeviceHandle device)
      : device_(std::move(device)),
        inner_(driverOf(device_.get())),
        mostIdleBytes_(inner_.freeBytes() / kIdleDivisor) {
    properties_ = inner_.properties();
  }

  std::unique_ptr<Buffer> allocate(size_t bytes, Memory memory) override {
    const Kind kind(memory, bytes);
    if (auto idle = idle_.extract(kind)) {
      idleBytes_ -= bytes;
      return std::make_unique<Loan>(*this, kind, std::move(idle.mapped()));
    }
    freeBytes_.reset();
    try {
      return std::make_unique<Loan>(*this, kind, inner_.allocate(bytes, memory));
    } catch (const Error& error) {
      if (error.status() != KVX_OUT_OF_MEMORY || idle_.empty()) throw;
    }
    freeIdle();
    return allocate(bytes, memory);
  }

  uint64_t freeBytes() override {
    if (!freeBytes_) freeBytes_ = inner_.freeBytes();
    return *freeBytes_ + idleBytes_;
  }

  std::string pointerProblem(Address address, size_t bytes) override {
    return inner_.pointerProblem(address, bytes);
  }
  void upload(Address to, const void* from, size_t bytes, kvx_stream stream) override {
    inner_.upload(to, from, bytes, stream);
  }
  void download(void* to, Address from, size_t bytes, kvx_stream stream) override {
    inner_.download(to, from, bytes, stream);
  }
  void copy(Address to, Address from, size_t bytes, kvx_stream stream) override {
    inner_.copy(to, from, bytes, stream);
  }
  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override {
    return inner_.suitability(kernel);
  }
  [[nodiscard]] std::string obstacle(const kvx_abi_kernel& kernel) const override {
    return inner_.obstacle(kernel);
  }
  std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) override {
    return inner_.load(kernel);
  }
  std::unique_ptr<Event> createEvent() override { return inner_.createEvent(); }
  void wait(kvx_stream stream) override { inner_.wait(stream); }
  void waitForAllStreams() override { inner_.waitForAllStreams(); }
  bool isCapturing(kvx_stream stream) override { return inner_.isCapturing(stream); }
  bool mayBeReplayed(kvx_stream stream) override { return inner_.mayBeReplayed(stream); }
  std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) override {
    return inner_.record(launches);
  }

 protected:
  void launchBytes(const Kernel& kernel, uint32_t blocks, std::span<const std::byte> arguments,
                   kvx_stream stream) override {
    struct Access : Driver {
      using Driver::launchBytes;  // which is protected in another object
    };
    (inner_.*&Access::launchBytes)(kernel, blocks, arguments, stream);
  }

 private:
  using Kind = std::pair<Memory, size_t>;

  class Loan : public Buffer {
   public:
    Loan(RecyclingDriver& driver, Kind kind, std::unique_ptr<Buffer> buffer)
        : driver_(driver), kind_(std::move(kind)), buffer_(std::move(buffer)) {
      address_ = buffer_->address();
      host_ = buffer_->host();
      bytes_ = buffer_->bytes();
    }
    ~Loan() override { driver_.keep(kind_, std::move(buffer_)); }

   private:
    RecyclingDriver& driver_;
    Kind kind_;
    std::unique_ptr<Buffer> buffer_;
  };

  void keep(Kind kind, std::unique_ptr<Buffer> buffer) {
    idle_.emplace(kind, std::move(buffer));
    idleBytes_ += kind.second;
    if (idleBytes_ > mostIdleBytes_) freeIdle();
  }

  void freeIdle() {
    idle_.clear();
    idleBytes_ = 0;
    freeBytes_.reset();
  }

  client::DeviceHandle device_;
  Driver& inner_;
  uint64_t mostIdleBytes_;
  uint64_t idleBytes_ = 0;
  std::optional<uint64_t> freeBytes_;  // the inner driver's, since it last allocated or freed
  std::multimap<Kind, std::unique_ptr<Buffer>> idle_;
};

}  // namespace

client::DeviceHandle recyclingMemory(client::DeviceHandle device) {
  return client::DeviceHandle(deviceFor(std::make_shared<RecyclingDriver>(std::move(device))));
}

}  // namespace kvx::autotune

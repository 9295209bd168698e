// An open device: its driver, the memory that callers hold, and the kernels loaded on it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "runtime/device/driver.h"
#include "runtime/library/library.h"

namespace kvx::runtime {

std::shared_ptr<Driver> openDriver(std::string_view id);
std::shared_ptr<Driver> openDriverFor(const Library& library);

class Device : public Resource {
 public:
  explicit Device(std::shared_ptr<Driver> driver) : driver_(std::move(driver)) {}
  ~Device() override;

  [[nodiscard]] Driver& driver() const { return *driver_; }

  Address allocate(std::size_t bytes);
  void free(Address address);
  // Waits before memory is freed. A device that has failed is as idle as it will get.
  void drain() noexcept;

  // Loaded once for all of a library's caches, and valid for as long as the library is.
  const Kernel& kernel(const Library& library, const kvx_abi_kernel& kernel);

 private:
  struct LoadedKernel {
    std::shared_ptr<const std::atomic<bool>> libraryReleased;
    std::unique_ptr<Kernel> kernel;
  };

  std::shared_ptr<Driver> driver_;
  std::mutex buffersMutex_;
  std::map<Address, std::unique_ptr<Buffer>> buffers_;
  std::mutex kernelsMutex_;
  std::map<const kvx_abi_kernel*, LoadedKernel> kernels_;
};

}  // namespace kvx::runtime

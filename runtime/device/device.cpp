#include "runtime/device/device.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/error.h"

namespace kvx::runtime {
namespace {

struct Backend {
  std::string_view idPrefix;
  std::string_view targetPrefix;
  std::shared_ptr<Driver> (*open)(unsigned index);
};

constexpr std::array kBackends{Backend{"cuda:", "sm_", openCudaDriver},
                               Backend{"vulkan:", "vulkan", openVulkanDriver}};

// The backend's first device that runs the library. Adds to `reasons` why others were passed over.
std::shared_ptr<Driver> firstSuitable(const Backend& backend, const Library& library,
                                      std::string& reasons) {
  for (unsigned index = 0;; ++index) {
    try {
      std::shared_ptr<Driver> driver = backend.open(index);
      if (library.runsOn(*driver)) return driver;
      reasons += concat("; ", driver->properties().id, " is ", driver->properties().target);
    } catch (const Error& error) {
      const bool pastTheLast = error.status() == KVX_NOT_FOUND;
      if (!pastTheLast && error.status() != KVX_INCOMPATIBLE) throw;
      if (!pastTheLast || index == 0) reasons += concat("; ", error.what());
      if (pastTheLast) return nullptr;
    }
  }
}

}  // namespace

std::shared_ptr<Driver> openDriver(std::string_view id) {
  for (const Backend& backend : kBackends) {
    if (!id.starts_with(backend.idPrefix)) continue;
    const char* end = id.data() + id.size();
    unsigned index = 0;
    const auto parsed = std::from_chars(id.data() + backend.idPrefix.size(), end, index);
    if (parsed.ec != std::errc() || parsed.ptr != end) break;
    try {
      return backend.open(index);
    } catch (const Error& error) {
      fail(error.status(), "cannot open device ", id, ": ", error.what());
    }
  }
  fail(KVX_INVALID_ARGUMENT, "unknown device '", id, "'; expected cuda:N or vulkan:N");
}

std::shared_ptr<Driver> openDriverFor(const Library& library) {
  std::string reasons;
  for (const Backend& backend : kBackends) {
    const bool targeted = std::ranges::any_of(library.kernels(), [&](const kvx_abi_kernel& kernel) {
      return std::string_view(kernel.target).starts_with(backend.targetPrefix);
    });
    if (!targeted) continue;
    if (auto driver = firstSuitable(backend, library, reasons)) return driver;
  }
  fail(KVX_NOT_FOUND, "no device can run library ", library.abi().name, ", which was built for ",
       library.targets(), reasons);
}

Device::~Device() {
  if (!buffers_.empty()) drain();
}

void Device::drain() noexcept {
  static_cast<void>(guarded([&] { driver_->waitForAllStreams(); }));
}

Address Device::allocate(std::size_t bytes) {
  std::unique_ptr<Buffer> buffer =
      driver_->allocate(std::max<std::size_t>(bytes, 1), Memory::Device);
  const Address address = buffer->address();
  const std::scoped_lock lock(buffersMutex_);
  buffers_.emplace(address, std::move(buffer));
  return address;
}

void Device::free(Address address) {
  drain();
  const std::scoped_lock lock(buffersMutex_);
  buffers_.erase(address);
}

const Kernel& Device::kernel(const Library& library, const kvx_abi_kernel& kernel) {
  const std::scoped_lock lock(kernelsMutex_);
  // Released libraries' kernels go first, because a new library's may have the same addresses.
  std::erase_if(kernels_, [](const auto& entry) { return entry.second.libraryReleased->load(); });
  auto found = kernels_.find(&kernel);
  if (found == kernels_.end()) {
    found =
        kernels_.emplace(&kernel, LoadedKernel{library.released(), driver_->load(kernel)}).first;
  }
  return *found->second.kernel;
}

}  // namespace kvx::runtime

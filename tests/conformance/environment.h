// The device under test, the command line's choices, and how a test stops.
#pragma once

#include <filesystem>
#include <memory>
#include <source_location>
#include <string>

#include "kvx/kvx.h"

namespace kvx::conformance {

struct Environment {
  std::string deviceId;
  std::string target;
  std::string method;  // if given, every step takes a schedule of this method
  std::filesystem::path libraries;
  int seeds = 6;
  int firstSeed = 0;
  bool isLong = false;
  bool poisonsPools = false;

  std::shared_ptr<kvx_device> device;
  DLDevice tensors{};
  bool onCpu = false;

  [[nodiscard]] bool isCuda() const { return tensors.device_type == kDLCUDA; }
};

// Set once, before any test is registered.
inline Environment environment;

inline kvx_device* device() { return environment.device.get(); }

// A size that the device gets through quickly.
inline int sized(int onCpu, int onGpu) { return environment.onCpu ? onCpu : onGpu; }

// Fails the test and ends it, from any depth of helpers. Traces in scope are printed.
[[noreturn]] void stop(const std::string& message,
                       std::source_location where = std::source_location::current());

// Stops unless a call of the C API succeeded.
void must(kvx_status status, std::source_location where = std::source_location::current());

inline constexpr std::uint64_t kMiB = 1 << 20, kGiB = 1 << 30;

}  // namespace kvx::conformance

// The switch that makes allocations fail in the tests' own build of the runtime.
#pragma once

#include <cstdint>

#include "kvx/kvx.h"

namespace kvx::soundness {

struct Faults {
  static constexpr std::int64_t kNever = -1;

  // After this many allocations one fails, and so do the later ones on its side: host or device.
  std::int64_t allowed = kNever;
  bool hostIsFull = false, deviceIsFull = false;
  std::uint64_t trail = 0;  // a hash of the requests up to the first that failed

  [[nodiscard]] bool fired() const { return hostIsFull || deviceIsFull; }
};

// This thread's.
extern "C" KVX_API Faults* kvx_test_faults();
// Of the driver's: memory, buffers, modules and events.
extern "C" KVX_API std::int64_t kvx_test_live_objects();

}  // namespace kvx::soundness

// When a kernel's use of local memory counts against it.
#pragma once

#include <cstdint>

#include "abi/schedule.h"

namespace kvx {

// Kernels that decode pages fill their registers on purpose. The driver's compiler then often moves
// out a few values that wait for the main loop to end, which costs far less than a narrower tile.
inline bool spillsTooMuch(const Schedule& schedule, std::uint64_t localBytes) {
  constexpr std::uint64_t kHarmlessBytes = 64;
  return localBytes > (schedule.method == Method::Codes ? 0 : kHarmlessBytes);
}

}  // namespace kvx

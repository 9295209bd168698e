// What decoding with no graph costs the host, and the memory that the cache then holds.
#pragma once

#include <cstdint>

#include "autotune/measure/rig.h"

namespace kvx::autotune {

struct HostCost {
  // Of one call, which finds the device idle: the median over the steps.
  double planMicroseconds = 0, stepMicroseconds = 0;
  uint64_t usedBytes = 0;  // pages, rings and ledgers
  uint64_t reservedBytes = 0;
};

HostCost measureHostCost(const Rig& rig, const Variant& variant, uint32_t steps);

}  // namespace kvx::autotune

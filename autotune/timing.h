// Times a step, an append and their yardsticks alike: as launches recorded once and replayed,
// rotating among enough copies of the data that the device's cache never holds it.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "autotune/rig.h"

namespace kvx::autotune {

struct Effort {
  static constexpr uint32_t kMaxCopies = 128;

  uint32_t steps = 128;                // consecutive ones on each copy, in one replay
  uint32_t replays = 7;                // after one that warms up
  uint64_t rotateBytes = 512'000'000;  // the copies add up to this; 0: one copy

  [[nodiscard]] uint32_t copiesOf(uint64_t bytes) const;
};

// Enough to rank schedules on a CPU, where a step takes a thousand times as long.
inline constexpr Effort kCpuEffort{.steps = 4, .replays = 3, .rotateBytes = 0};

struct Timing {
  double microseconds = 0;  // of one launch: the median over the replays
  double spread = 0;        // the slowest replay less the fastest, over the median
};

struct StepTiming {
  Timing step;
  uint64_t bytes = 0;  // that the timed steps must read, on average
  uint32_t copies = 1;
  std::string schedule;
  kvx_tuning tuning = KVX_TUNING_DEFAULT;
};

// `first` is the first copy, from rig.fill(variant). Stops after one timed replay if a step took
// more than `giveUpAbove` microseconds.
StepTiming timeStep(const Rig& rig, const Variant& variant, FilledCache first, const Effort& effort,
                    double giveUpAbove = std::numeric_limits<double>::infinity());

// The library's kernel that only reads, on the best of several grids.
Timing timeReadOnly(const Rig& rig, const kvx_library* library, uint64_t bytes,
                    const Effort& effort);

struct AppendTiming {
  Timing append;  // of the whole workload's prompts, in one call
  Timing copy;    // of the same 16-bit keys and values, within the device
  uint64_t bytes = 0;
};

AppendTiming timeAppend(const Rig& rig, const Variant& variant, const Effort& effort);

}  // namespace kvx::autotune

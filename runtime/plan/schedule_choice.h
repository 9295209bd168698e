// Chooses among the schedules that a library has for one layer class.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "abi/tuning_db.h"
#include "kvx/kvx.h"
#include "runtime/device/driver.h"
#include "runtime/plan/planner.h"

namespace kvx::runtime {

struct ScheduleChoice {
  std::size_t index = 0;
  kvx_tuning tuning = KVX_TUNING_DEFAULT;
  std::string reason;
};

// `kernels` are the class's step kernels for the device, the default first.
ScheduleChoice chooseSchedule(const TuningDatabase& database, const DeviceProperties& device,
                              const ClassLayout& layout,
                              std::span<const kvx_abi_kernel* const> kernels,
                              std::span<const SequenceWork> work);

// The same among its append kernels, or its score kernels. Decode steps keep the default.
ScheduleChoice choosePromptSchedule(const TuningDatabase& database, const DeviceProperties& device,
                                    const ClassLayout& layout,
                                    std::span<const kvx_abi_kernel* const> kernels,
                                    std::span<const SequenceWork> work);

struct ScheduleChoices {
  ScheduleChoice step, append, score;
};

}  // namespace kvx::runtime

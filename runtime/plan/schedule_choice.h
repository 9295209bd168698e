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

// Fails, naming the others, if no kernel has the schedule.
const kvx_abi_kernel* findSchedule(std::span<const kvx_abi_kernel* const> kernels,
                                   std::string_view schedule);

// The kernel that the estimate alone would take.
std::size_t untunedKernel(const ClassLayout& layout, std::span<const kvx_abi_kernel* const> kernels,
                          std::span<const SequenceWork> work, std::uint32_t computeUnits);

// As chooseSchedule, among its append kernels, or its score kernels. Decode steps keep the default.
ScheduleChoice choosePromptSchedule(const TuningDatabase& database, const DeviceProperties& device,
                                    const ClassLayout& layout,
                                    std::span<const kvx_abi_kernel* const> kernels,
                                    std::span<const SequenceWork> work);

struct ScheduleChoices {
  ScheduleChoice step, append, score;
};

}  // namespace kvx::runtime

// Chooses among the schedules that a library has for one layer class.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "kvx/kvx.h"
#include "runtime/planner.h"
#include "runtime/tuning_db.h"

namespace kvx::runtime {

struct ScheduleChoice {
  std::size_t index = 0;
  kvx_tuning tuning = KVX_TUNING_DEFAULT;
  std::string reason;
};

// `kernels` are the class's step kernels for the device, the default first.
ScheduleChoice chooseSchedule(const TuningDatabase& database, std::string_view device,
                              const ClassLayout& layout,
                              std::span<const kvx_abi_kernel* const> kernels,
                              std::span<const SequenceWork> work);

}  // namespace kvx::runtime

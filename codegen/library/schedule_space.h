// The schedules that fit a layer and a target.
#pragma once

#include <vector>

#include "abi/schedule.h"
#include "codegen/targets/target.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// Says why the schedule does not fit the layer or the target.
llvm::Error checkSchedule(const Schedule& schedule, const LayerSpec& layer, const Target& target);
inline bool fits(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  return !llvm::errorToBool(checkSchedule(schedule, layer, target));
}

// Every schedule worth trying, the likeliest first.
std::vector<Schedule> candidateSchedules(const LayerSpec& layer, const Target& target,
                                         Role kernel = Role::Step);

// The defaults of the kernel that stores without attending, and of the one that scores a prompt.
Schedule appendSchedule(const LayerSpec& layer, const Target& target);
Schedule scoreSchedule(const LayerSpec& layer, const Target& target);

}  // namespace kvx

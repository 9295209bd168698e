// The schedules of the step kernel that are worth trying.
#pragma once

#include <vector>

#include "abi/schedule.h"
#include "codegen/targets/target.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// The target as a step kernel uses it. On tensor cores only Method::Channels reads a latent, and
// otherwise a latent takes the form without them.
Target targetForStep(const LayerSpec& layer, Method method, Target target);

// The likeliest for a step of one token comes first.
std::vector<Schedule> stepSchedules(const LayerSpec& layer, const Target& target);

}  // namespace kvx

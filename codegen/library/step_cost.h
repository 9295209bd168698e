// What a step kernel's arithmetic costs. Both the compiler and the runtime rank schedules by it.
#pragma once

#include "abi/schedule.h"
#include "codegen/targets/target.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// What one pass of a step kernel over a page costs, as the bytes that could be read in that time.
int pageWork(const LayerSpec& layer, const Target& target, const Schedule& schedule);

}  // namespace kvx

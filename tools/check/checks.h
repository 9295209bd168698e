// What kvx-check tries on one device, with one library of the preset `kvx` at 4 bits.
#pragma once

#include <ostream>

#include "kvx/kvx.h"

namespace kvx::tools {

// Prints a line for each check as it ends, so that a crash loses none. False if any failed.
bool runChecks(kvx_library* library, kvx_device* device, std::ostream& out);

}  // namespace kvx::tools

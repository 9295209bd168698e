// A search makes the same caches for every candidate, and a GPU driver takes longer to allocate and
// free their memory than the GPU takes to fill and time them.
#pragma once

#include "runtime/api/handles.h"

namespace kvx::autotune {

// The same device, but memory that is freed is kept for the next allocation of its size.
client::DeviceHandle recyclingMemory(client::DeviceHandle device);

}  // namespace kvx::autotune

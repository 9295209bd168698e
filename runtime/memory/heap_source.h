// Where a cache's slabs come from: the device, or the caller's allocator.
#pragma once

#include "runtime/device/driver.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

HeapSource heapSourceFor(Driver& driver, const kvx_cache_options& options);

}  // namespace kvx::runtime

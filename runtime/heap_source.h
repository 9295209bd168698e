// Where a cache's slabs come from: the device, or the caller's allocator.
#pragma once

#include "runtime/driver.h"
#include "runtime/pool.h"

namespace kvx::runtime {

HeapSource heapSourceFor(Driver& driver, const kvx_cache_options& options);

}  // namespace kvx::runtime

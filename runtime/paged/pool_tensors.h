// Turns an engine's pool into a kernel's arguments, and refuses one that does not fit the layout.
#pragma once

#include "abi/class_layout.h"
#include "abi/paged_abi.h"
#include "kvx/kvx_paged.h"
#include "runtime/device/driver.h"

namespace kvx::runtime {

// The tables need a row for each of `requests`. `layout.maxDrop` is the longest draft.
kvx_abi_pool checkPool(const kvx_paged_pool& pool, const ClassLayout& layout,
                       std::uint32_t requests, Driver& driver);

}  // namespace kvx::runtime

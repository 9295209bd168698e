// What kvx's own tools may see behind the C API's handles. Link kvx_runtime_internal in place of
// kvx. These calls throw runtime::Error, which `guarded` turns into a status.
#pragma once

#include "abi/kernel_abi.h"
#include "kvx/kvx.h"
#include "runtime/device/driver.h"
#include "runtime/error.h"

namespace kvx::runtime {

// A device for a driver that the caller opened. Release it with kvx_device_release.
kvx_device* deviceFor(std::shared_ptr<Driver> driver);

Driver& driverOf(kvx_device* device);
const kvx_abi_library& descriptionOf(const kvx_library* library);
const kvx_abi_layer_class& classOf(const kvx_library* library, std::uint32_t layer);

// The library's KVX_ABI_SCAN kernel for the device. Its `target` is that of all the kernels that
// the device would run.
const kvx_abi_kernel& scanKernelOf(const kvx_library* library, kvx_device* device);
// Why the device takes that target, and no better one.
std::string targetReasonOf(const kvx_library* library, kvx_device* device);

}  // namespace kvx::runtime

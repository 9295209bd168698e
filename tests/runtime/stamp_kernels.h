// Kernels that follow library_abi.h but compute nothing. They move the first four bytes of each
// key and value, its stamp, through rings and pages, so a read shows whether the runtime kept them.
#pragma once

#include "tests/runtime/host_driver.h"

namespace kvx::runtime {

void runStampKernel(HostDriver& device, const kvx_abi_kernel& kernel, std::uint32_t blocks,
                    const void* arguments);

}  // namespace kvx::runtime

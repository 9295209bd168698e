// Kernels that follow kernel_abi.h but compute nothing. They move the first four bytes of each
// key and value, its stamp, through rings and pages, so a read shows whether the runtime kept them.
#pragma once

#include "tests/runtime/host_driver.h"

namespace kvx::runtime {

void runStampKernel(HostDriver& device, const kvx_abi_kernel& kernel, std::uint32_t blocks,
                    const void* arguments);
// In stamp_policy.cpp.
void runPolicyKernel(HostDriver& device, const kvx_abi_kernel& kernel, std::uint32_t blocks,
                     const void* arguments);

const kvx_abi_constants& constantsOf(HostDriver& device, const auto& arguments) {
  return device.at<kvx_abi_constants>(arguments.constants);
}

template <typename Visitor>
void forEachItem(HostDriver& device, Address items, std::uint32_t blocks, Visitor visit) {
  for (std::uint32_t block = 0; block < blocks; ++block) {
    for (Address next = items + block * sizeof(kvx_abi_item); next != 0;) {
      const kvx_abi_item item = device.at<kvx_abi_item>(next);
      if (item.work != 0) visit(item);
      next = item.next;
    }
  }
}

}  // namespace kvx::runtime

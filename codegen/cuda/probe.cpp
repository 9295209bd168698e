#include "codegen/cuda/probe.h"

#include <cuda.h>
#include <dlfcn.h>

namespace kvx {

std::vector<int> presentComputeCapabilities() {
  // Never closed: an initialized driver has threads of its own.
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return {};
#define KVX_DRIVER(name) reinterpret_cast<decltype(&(name))>(dlsym(driver, #name))
  const auto init = KVX_DRIVER(cuInit);
  const auto getDevice = KVX_DRIVER(cuDeviceGet);
  const auto getAttribute = KVX_DRIVER(cuDeviceGetAttribute);
#undef KVX_DRIVER
  if (!init || !getDevice || !getAttribute || init(0) != CUDA_SUCCESS) return {};

  std::vector<int> capabilities;
  CUdevice device = 0;
  for (int ordinal = 0; getDevice(&device, ordinal) == CUDA_SUCCESS; ++ordinal) {
    int major = 0;
    int minor = 0;
    getAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    getAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    capabilities.push_back(10 * major + minor);
  }
  return capabilities;
}

}  // namespace kvx

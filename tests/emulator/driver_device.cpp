// The stand-in driver: the device, its context, modules and launches.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "tests/emulator/driver.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/image.h"
#include "tests/emulator/module.h"

using namespace kvx::emulator;

namespace {

std::atomic<int> contextReferences;
thread_local int contextDepth = 0;

CUcontext theContext() { return reinterpret_cast<CUcontext>(&contextReferences); }
CUresult checkDevice(CUdevice device) { return device ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; }
Kernel& kernelOf(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

int driverMajor() { return setting("KVX_EMULATOR_CUDA", CUDA_VERSION / 1000); }

CUresult checkImage(std::string_view image) {
  constexpr std::size_t kDigits = 3;
  if (driverMajor() < 13 && image.substr(0, image.find('\n')).ends_with(kCuda13Tag)) {
    return image.starts_with(kPtxTag) ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION
                                      : CUDA_ERROR_INVALID_IMAGE;
  }
  if (image.starts_with(kCubinTag)) {
    const int built = std::stoi(std::string(image.substr(std::strlen(kCubinTag), kDigits)));
    const bool runs = built / 10 == capability() / 10 && built <= capability();
    return runs ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  if (!image.starts_with(kPtxTag)) return CUDA_ERROR_INVALID_IMAGE;
  if (setting("KVX_EMULATOR_OLD_DRIVER", 0)) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  const int built = std::stoi(std::string(image.substr(std::strlen(kPtxTag), kDigits)));
  return built <= capability() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_PTX;
}

// Splits the one buffer that `extra` describes into the kernel's naturally aligned parameters.
CUresult unpackArguments(void** extra, Launch& launch) {
  const char* buffer = nullptr;
  std::size_t bytes = 0;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *static_cast<std::size_t*>(extra[1]);
  }
  std::size_t offset = 0;
  for (u32 i = 0; i < launch.entry->count; ++i) {
    const std::size_t size = launch.entry->sizes[i];
    offset = (offset + size - 1) / size * size;
    if (!buffer || offset + size > bytes) return CUDA_ERROR_INVALID_VALUE;
    std::memcpy(&launch.arguments.emplace_back(), buffer + offset, size);
    offset += size;
  }
  return offset == bytes ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

}  // namespace

CUresult kvx::emulator::checkContext() {
  if (!contextDepth) return CUDA_ERROR_INVALID_CONTEXT;
  return contextReferences ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = driverMajor() * 1000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  thread_local char text[64];
  std::snprintf(text, sizeof text, "CUresult %d from the emulator", error);
  *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : text;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return checkDevice(ordinal);
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  std::snprintf(name, len, "kvx emulator");
  return checkDevice(dev);
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *pi = capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *pi = capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *pi = kComputeUnits; break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *pi = INT32_MAX; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *pi = kMaxThreads; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *pi = sharedPerBlock(); break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *pi = sharedPerUnit(); break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *pi = kCacheBytes; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return checkDevice(dev);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  KVX_TRY(checkDevice(dev));
  ++contextReferences;
  *pctx = theContext();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  KVX_TRY(checkDevice(dev));
  if (contextReferences-- == 0) fault("the context was released more often than it was retained");
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  if (ctx != theContext()) return CUDA_ERROR_INVALID_CONTEXT;
  ++contextDepth;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (!contextDepth) return CUDA_ERROR_INVALID_CONTEXT;
  --contextDepth;
  if (pctx) *pctx = theContext();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  KVX_ENTER();
  const std::string_view text = static_cast<const char*>(image);
  KVX_TRY(checkImage(text));
  // Without the tags, a cubin and its PTX share one compiled kernel.
  *module = reinterpret_cast<CUmodule>(new Module(std::string(text.substr(text.find('\n') + 1))));
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  KVX_ENTER();
  delete reinterpret_cast<Module*>(hmod);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  KVX_ENTER();
  *hfunc = reinterpret_cast<CUfunction>(reinterpret_cast<Module*>(hmod)->find(name));
  return *hfunc ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  KVX_ENTER();
  switch (attrib) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      if (value < 0 || value > sharedPerBlock()) return CUDA_ERROR_INVALID_VALUE;
      kernelOf(hfunc).maxSharedBytes = value;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      return value < -1 || value > 100 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void** kernelParams,
                        void** extra) {
  KVX_ENTER();
  if (kernelParams || gridDimY != 1 || gridDimZ != 1 || blockDimY != 1 || blockDimZ != 1) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  Kernel& kernel = kernelOf(f);
  if (!gridDimX || !blockDimX || blockDimX > std::min(kernel.maxThreads(), kMaxThreads) ||
      sharedMemBytes > kernel.maxSharedBytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Launch launch{.entry = &kernel.entry(),
                .blocks = gridDimX,
                .threads = blockDimX,
                .sharedBytes = sharedMemBytes};
  launch.name = kernel.description();
  KVX_TRY(unpackArguments(extra, launch));
  return submit(hStream, [launch] { runGrid(launch); });
}

// The CUDA driver's entry points that kvx uses, found in libcuda.so.1 by their exported names.
#pragma once

#include <cuda.h>

// cuda.h redirects this name to a symbol that drivers before CUDA 12.8 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);

#define KVX_CUDA_FUNCTIONS(X)          \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorString)                  \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease_v2)      \
  X(cuCtxPushCurrent_v2)               \
  X(cuCtxPopCurrent_v2)                \
  X(cuCtxSynchronize)                  \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemGetInfo_v2)                   \
  X(cuMemAlloc_v2)                     \
  X(cuMemFree_v2)                      \
  X(cuMemHostAlloc)                    \
  X(cuMemHostGetDevicePointer_v2)      \
  X(cuMemFreeHost)                     \
  X(cuMemcpyHtoDAsync_v2)              \
  X(cuMemcpyDtoHAsync_v2)              \
  X(cuMemcpyDtoDAsync_v2)              \
  X(cuPointerGetAttributes)            \
  X(cuModuleLoadData)                  \
  X(cuModuleUnload)                    \
  X(cuModuleGetFunction)               \
  X(cuFuncSetAttribute)                \
  X(cuLaunchKernel)                    \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy_v2)                \
  X(cuStreamSynchronize)               \
  X(cuStreamIsCapturing)               \
  X(cuStreamBeginCapture_v2)           \
  X(cuStreamEndCapture)                \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphLaunch)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphExecDestroy)                \
  X(cuEventCreate)                     \
  X(cuEventDestroy_v2)                 \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)                \
  X(cuEventElapsedTime)

namespace kvx::runtime::cuda {

struct Api {
#define KVX_DECLARE(name) decltype(&::name) name = nullptr;
  KVX_CUDA_FUNCTIONS(KVX_DECLARE)
#undef KVX_DECLARE
};

// Loads and initializes the driver on first use. Fails with KVX_NOT_FOUND if there is none.
const Api& api();

// Fails unless `result` is success; `action` completes "CUDA could not ...".
void check(CUresult result, const char* action);

// Fails with KVX_NOT_FOUND past the last device. These two create no context.
CUdevice findDevice(unsigned index);
// 10 * major + minor
int capabilityOf(CUdevice device);

}  // namespace kvx::runtime::cuda

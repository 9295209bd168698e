#include "runtime/device/cuda/api.h"

#include <dlfcn.h>

#include <string>

#include "runtime/device/origin.h"
#include "runtime/error.h"

namespace kvx::runtime::cuda {
namespace {

std::string describe(const Api& functions, CUresult result) {
  const char* text = nullptr;
  functions.cuGetErrorString(result, &text);
  return concat(text ? text : "unknown error", " (error ", static_cast<int>(result), ")");
}

Api load() {
  // Never closed: the driver's own threads outlive any use of it.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(KVX_NOT_FOUND, "there is no CUDA driver (", dlerror(), ")");
  const auto find = [&](const char* name) {
    void* symbol = dlsym(library, name);
    if (!symbol) fail(KVX_NOT_FOUND, "the CUDA driver is too old: it lacks ", name);
    return symbol;
  };
  Api functions;
#define KVX_LOAD(name) functions.name = reinterpret_cast<decltype(functions.name)>(find(#name));
  KVX_CUDA_FUNCTIONS(KVX_LOAD)
#undef KVX_LOAD
  if (const CUresult result = functions.cuInit(0); result != CUDA_SUCCESS) {
    fail(KVX_NOT_FOUND, "the CUDA driver cannot start: ", describe(functions, result));
  }
  return functions;
}

kvx_status statusOf(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY: return KVX_OUT_OF_MEMORY;
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION: return KVX_INCOMPATIBLE;
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: return KVX_INVALID_STATE;
    default: return KVX_DEVICE_ERROR;
  }
}

}  // namespace

const Api& api() {
  static const Api functions = load();
  return functions;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const bool mayBeTooNew =
      result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  fail(statusOf(result), "CUDA could not ", action, ": ", describe(api(), result),
       mayBeTooNew ? "; compile with an NVRTC that is no newer than the driver: the extra "
                     "kvx[cuda12] brings version 12, and KVX_NVRTC names any other"
                   : "");
}

CUdevice findDevice(unsigned index) {
  const Api& functions = api();
  static const Origin kStart;
  kStart.requireThisProcess("CUDA was started");
  int count = 0;
  check(functions.cuDeviceGetCount(&count), "count the devices");
  if (index >= static_cast<unsigned>(count)) {
    fail(KVX_NOT_FOUND, "CUDA has ", count, count == 1 ? " device" : " devices");
  }
  CUdevice device = 0;
  check(functions.cuDeviceGet(&device, static_cast<int>(index)), "find the device");
  return device;
}

int capabilityOf(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute name) {
    int value = 0;
    check(api().cuDeviceGetAttribute(&value, name, device), "describe the device");
    return value;
  };
  return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

}  // namespace kvx::runtime::cuda

// A device's primary context, which kvx shares with the CUDA runtime and so with its callers.
#pragma once

#include "runtime/device/cuda/api.h"
#include "runtime/device/driver.h"

namespace kvx::runtime::cuda {

class Context : public Resource {
 public:
  explicit Context(CUdevice device) : device_(device) {
    check(api().cuDevicePrimaryCtxRetain(&context_, device), "open the device's context");
  }
  ~Context() override { api().cuDevicePrimaryCtxRelease_v2(device_); }

  // Calls a driver function with the context current, and then restores the caller's. The relaxed
  // capture mode lets this thread allocate and poll while another one captures a graph.
  template <typename Function, typename... Arguments>
  CUresult call(Function Api::* function, Arguments... arguments) const noexcept {
    if (const CUresult pushed = api_.cuCtxPushCurrent_v2(context_); pushed != CUDA_SUCCESS) {
      return pushed;
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = (api_.*function)(arguments...);
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    api_.cuCtxPopCurrent_v2(&popped);
    return result;
  }

 private:
  const Api& api_ = api();
  CUdevice device_;
  CUcontext context_ = nullptr;
};

// Owns one of a context's objects, and destroys it with `kDestroy`.
template <typename Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(const Context& context) : context_(context) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_) context_.call(kDestroy, handle_);
  }

  [[nodiscard]] Handle get() const { return handle_; }
  // For the call that creates the object.
  [[nodiscard]] Handle* place() { return &handle_; }

 private:
  const Context& context_;
  Handle handle_{};
};

}  // namespace kvx::runtime::cuda

#include "tests/conformance/cuda_stream.h"

#include <cuda.h>
#include <dlfcn.h>

#include <format>

#include "tests/conformance/environment.h"

// Calls the driver's function of that exported name.
#define KVX_CUDA(name, ...) call<decltype(&(name))>(#name, __VA_ARGS__)

namespace kvx::conformance {
namespace {

template <class Function>
Function find(const char* name) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<Function>(dlsym(kDriver, name));
}

template <class Function, class... Arguments>
void call(const char* name, Arguments... arguments) {
  const CUresult result = find<Function>(name)(arguments...);
  if (result != CUDA_SUCCESS) stop(std::format("{} gave {}", name, static_cast<int>(result)));
}

// Only for a while, since kvx must work in a thread that has no context.
void inContext(const std::function<void()>& calls) {
  CUdevice cudaDevice = 0;
  CUcontext context = nullptr;
  KVX_CUDA(cuDeviceGet, &cudaDevice, environment.tensors.device_id);
  KVX_CUDA(cuDevicePrimaryCtxRetain, &context, cudaDevice);
  KVX_CUDA(cuCtxPushCurrent_v2, context);
  calls();
  KVX_CUDA(cuCtxPopCurrent_v2, &context);
  KVX_CUDA(cuDevicePrimaryCtxRelease_v2, cudaDevice);
}

}  // namespace

std::shared_ptr<void> newStream() {
  if (!environment.isCuda()) return nullptr;
  CUstream stream = nullptr;
  inContext([&] { KVX_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING); });
  return {stream, [](CUstream done) { inContext([&] { KVX_CUDA(cuStreamDestroy_v2, done); }); }};
}

std::function<void()> captureGraph(kvx_stream stream, const std::function<void()>& calls) {
  const auto cudaStream = static_cast<CUstream>(stream);
  CUgraphExec made = nullptr;
  inContext([&] {
    CUgraph graph = nullptr;
    KVX_CUDA(cuStreamBeginCapture_v2, cudaStream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    calls();
    KVX_CUDA(cuStreamEndCapture, cudaStream, &graph);
    KVX_CUDA(cuGraphInstantiateWithFlags, &made, graph, 0);
    KVX_CUDA(cuGraphDestroy, graph);
  });
  const std::shared_ptr<CUgraphExec_st> owner(
      made, [](CUgraphExec done) { inContext([&] { KVX_CUDA(cuGraphExecDestroy, done); }); });
  return [=] { inContext([&] { KVX_CUDA(cuGraphLaunch, owner.get(), cudaStream); }); };
}

std::function<bool()> watchEnd(kvx_stream stream) {
  CUevent made = nullptr;
  inContext([&] {
    KVX_CUDA(cuEventCreate, &made, CU_EVENT_DISABLE_TIMING);
    KVX_CUDA(cuEventRecord, made, static_cast<CUstream>(stream));
  });
  const std::shared_ptr<CUevent_st> event(
      made, [](CUevent done) { inContext([&] { KVX_CUDA(cuEventDestroy_v2, done); }); });
  return [event] {
    bool ended = false;
    inContext([&] {
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      KVX_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
      ended = find<decltype(&cuEventQuery)>("cuEventQuery")(event.get()) == CUDA_SUCCESS;
      KVX_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    });
    return ended;
  };
}

}  // namespace kvx::conformance

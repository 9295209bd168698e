#include "runtime/device/driver.h"

#include <array>
#include <charconv>
#include <string_view>

#include "runtime/device/cuda/context.h"
#include "runtime/error.h"

namespace kvx::runtime::cuda {
namespace {

CUstream toStream(kvx_stream stream) { return static_cast<CUstream>(stream); }

class CudaBuffer : public Buffer {
 public:
  CudaBuffer(const Context& context, std::size_t bytes, Memory memory)
      : device_(context), pinned_(context) {
    const std::string action = concat("allocate ", bytes, " bytes");
    CUdeviceptr address = 0;
    if (memory == Memory::Device) {
      check(context.call(&Api::cuMemAlloc_v2, device_.place(), bytes), action.c_str());
      address = device_.get();
    } else {
      check(context.call(&Api::cuMemHostAlloc, pinned_.place(), bytes, CU_MEMHOSTALLOC_DEVICEMAP),
            action.c_str());
      check(context.call(&Api::cuMemHostGetDevicePointer_v2, &address, pinned_.get(), 0),
            "map host memory");
    }
    address_ = address;
    host_ = static_cast<std::byte*>(pinned_.get());
    bytes_ = bytes;
  }

 private:
  Owned<CUdeviceptr, &Api::cuMemFree_v2> device_;
  Owned<void*, &Api::cuMemFreeHost> pinned_;
};

struct CudaKernel : Kernel {
  explicit CudaKernel(const Context& context) : module(context) {}

  Owned<CUmodule, &Api::cuModuleUnload> module;
  CUfunction function = nullptr;
  unsigned threads = 0;
  unsigned sharedBytes = 0;
};

class CudaEvent : public Event {
 public:
  CudaEvent(const Context& context, unsigned flags) : context_(context), event_(context) {
    check(context.call(&Api::cuEventCreate, event_.place(), flags), "create an event");
  }

  void record(kvx_stream stream) override {
    check(context_.call(&Api::cuEventRecord, get(), toStream(stream)), "record an event");
  }
  bool done() override {
    const CUresult result = context_.call(&Api::cuEventQuery, get());
    if (result == CUDA_ERROR_NOT_READY) return false;
    check(result, "finish earlier work");
    return true;
  }
  void wait() override { check(context_.call(&Api::cuEventSynchronize, get()), "finish its work"); }
  [[nodiscard]] CUevent get() const { return event_.get(); }

 private:
  const Context& context_;
  Owned<CUevent, &Api::cuEventDestroy_v2> event_;
};

class CudaRecording : public Recording {
 public:
  CudaRecording(const Context& context, const std::function<void(kvx_stream)>& launches)
      : context_(context),
        executable_(context),
        start_(context, CU_EVENT_DEFAULT),
        end_(context, CU_EVENT_DEFAULT) {
    Owned<CUstream, &Api::cuStreamDestroy_v2> stream(context);
    Owned<CUgraph, &Api::cuGraphDestroy> graph(context);
    check(context.call(&Api::cuStreamCreate, stream.place(), CU_STREAM_NON_BLOCKING),
          "create a stream");
    check(context.call(&Api::cuStreamBeginCapture_v2, stream.get(),
                       CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
          "begin a capture");
    const auto endCapture = [&] {
      return context.call(&Api::cuStreamEndCapture, stream.get(), graph.place());
    };
    try {
      launches(stream.get());
    } catch (...) {
      endCapture();
      throw;
    }
    check(endCapture(), "end a capture");
    check(context.call(&Api::cuGraphInstantiateWithFlags, executable_.place(), graph.get(), 0),
          "instantiate a graph");
  }

  double replay() override {
    start_.record(nullptr);
    check(context_.call(&Api::cuGraphLaunch, executable_.get(), nullptr), "launch a graph");
    end_.record(nullptr);
    end_.wait();
    float milliseconds = 0;
    check(context_.call(&Api::cuEventElapsedTime, &milliseconds, start_.get(), end_.get()),
          "time a graph");
    return milliseconds * 1e3;
  }

 private:
  const Context& context_;
  Owned<CUgraphExec, &Api::cuGraphExecDestroy> executable_;
  CudaEvent start_;
  CudaEvent end_;
};

// How a device can run the code of a target such as "sm_80". A capability is 10 * major + minor.
struct Compatibility {
  int capability = 0;
  bool cubin = false;
  bool ptx = false;
};

Compatibility compatibility(const kvx_abi_kernel& kernel, int device) {
  constexpr std::string_view kPrefix = "sm_";
  const std::string_view target = kernel.target;
  if (!target.starts_with(kPrefix)) return {};
  const char* end = target.data() + target.size();
  int code = 0;
  // A suffix, as in sm_90a, ties the code to that very architecture.
  const bool portable = std::from_chars(target.data() + kPrefix.size(), end, code).ptr == end;
  if (portable ? code > device : code != device) return {};
  return {code, kernel.binary.data && code / 10 == device / 10, kernel.ptx.data != nullptr};
}

class CudaDriver : public Driver {
 public:
  CudaDriver(CUdevice device, int ordinal) : context_(device), capability_(capabilityOf(device)) {
    const auto attribute = [&](CUdevice_attribute name) {
      int value = 0;
      check(api().cuDeviceGetAttribute(&value, name, device), "describe the device");
      return static_cast<std::uint32_t>(value);
    };
    std::array<char, 256> name{};
    check(api().cuDeviceGetName(name.data(), name.size(), device), "name the device");
    int version = 0;
    check(api().cuDriverGetVersion(&version), "give its version");
    properties_ = {
        .id = concat("cuda:", ordinal),
        .name = name.data(),
        .target = concat("sm_", capability_),
        .driverVersion = concat("CUDA ", version / 1000, ".", version % 1000 / 10),
        .tensors = {kDLCUDA, ordinal},
        .computeUnits = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .maxBlocks = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
        .maxThreads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        .maxSharedBytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .maxAllocationBytes = UINT64_MAX,
        .cacheBytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
  }

  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory) override {
    return std::make_unique<CudaBuffer>(context_, bytes, memory);
  }

  std::uint64_t freeBytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(context_.call(&Api::cuMemGetInfo_v2, &free, &total), "count the free memory");
    return free;
  }

  std::string pointerProblem(Address address, std::size_t /*bytes*/) override {
    unsigned type = 0;
    int ordinal = 0;
    unsigned managed = 0;
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_IS_MANAGED};
    std::array<void*, names.size()> values{&type, &ordinal, &managed};
    const CUresult result = context_.call(&Api::cuPointerGetAttributes, names.size(), names.data(),
                                          values.data(), address);
    if (result != CUDA_ERROR_INVALID_VALUE) check(result, "look up a pointer");
    if (managed) return {};
    if (type != CU_MEMORYTYPE_DEVICE) {
      return concat("points to host memory or to none, not to memory of ", properties_.id);
    }
    if (ordinal == properties_.tensors.device_id) return {};
    return concat("points to memory of cuda:", ordinal, ", not of ", properties_.id);
  }

  void upload(Address to, const void* from, std::size_t bytes, kvx_stream stream) override {
    check(context_.call(&Api::cuMemcpyHtoDAsync_v2, to, from, bytes, toStream(stream)), "upload");
    wait(stream);
  }

  void download(void* to, Address from, std::size_t bytes, kvx_stream stream) override {
    check(context_.call(&Api::cuMemcpyDtoHAsync_v2, to, from, bytes, toStream(stream)), "download");
    wait(stream);
  }

  void copy(Address to, Address from, std::size_t bytes, kvx_stream stream) override {
    check(context_.call(&Api::cuMemcpyDtoDAsync_v2, to, from, bytes, toStream(stream)), "copy");
  }

  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override {
    const auto [capability, cubin, ptx] = compatibility(kernel, capability_);
    if (cubin) return capability_ + capability;
    return ptx ? capability : 0;
  }

  // The cubin comes first: it needs no compiling, and a driver refuses PTX from a newer toolkit.
  std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) override {
    auto loaded = std::make_unique<CudaKernel>(context_);
    const Compatibility runs = compatibility(kernel, capability_);
    CUresult result = CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (runs.cubin) {
      result = context_.call(&Api::cuModuleLoadData, loaded->module.place(), kernel.binary.data);
    }
    if (runs.ptx && result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
      result = context_.call(&Api::cuModuleLoadData, loaded->module.place(), kernel.ptx.data);
    }
    const std::string action = concat("load kernel ", kernel.entry, " for ", kernel.target,
                                      " with the driver of ", properties_.driverVersion);
    check(result, action.c_str());
    check(context_.call(&Api::cuModuleGetFunction, &loaded->function, loaded->module.get(),
                        kernel.entry),
          action.c_str());
    const auto set = [&](CUfunction_attribute name, int value) {
      check(context_.call(&Api::cuFuncSetAttribute, loaded->function, name, value), action.c_str());
    };
    if (kernel.shared_bytes > 0) {
      set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(kernel.shared_bytes));
      set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
    }
    loaded->threads = kernel.threads;
    loaded->sharedBytes = kernel.shared_bytes;
    return loaded;
  }

  std::unique_ptr<Event> createEvent() override {
    return std::make_unique<CudaEvent>(context_, CU_EVENT_DISABLE_TIMING);
  }

  void wait(kvx_stream stream) override {
    check(context_.call(&Api::cuStreamSynchronize, toStream(stream)), "finish its work");
  }

  // Releasing a handle calls this, and a garbage collector may release while any thread captures a
  // graph. cuCtxSynchronize would invalidate that capture in every mode, and CUDA cannot say if
  // there is one. Freeing memory also waits for all running CUDA streams, and the relaxed mode
  // allows it.
  void waitForAllStreams() override {
    CUdeviceptr byte = 0;
    const bool hasRoom = context_.call(&Api::cuMemAlloc_v2, &byte, 1) == CUDA_SUCCESS;
    check(hasRoom ? context_.call(&Api::cuMemFree_v2, byte) : context_.call(&Api::cuCtxSynchronize),
          "finish its work");
  }

  bool isCapturing(kvx_stream stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    check(context_.call(&Api::cuStreamIsCapturing, toStream(stream), &status), "use the stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  std::unique_ptr<Recording> record(const std::function<void(kvx_stream)>& launches) override {
    return std::make_unique<CudaRecording>(context_, launches);
  }

 protected:
  void launchBytes(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
                   kvx_stream stream) override {
    const auto& loaded = static_cast<const CudaKernel&>(kernel);
    std::size_t bytes = arguments.size();
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER,
                               const_cast<std::byte*>(arguments.data()),
                               CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    const CUresult result =
        context_.call(&Api::cuLaunchKernel, loaded.function, blocks, 1, 1, loaded.threads, 1, 1,
                      loaded.sharedBytes, toStream(stream), nullptr, extra.data());
    // KVX_OUT_OF_MEMORY would say that nothing has changed, but a step can be several launches.
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      fail(KVX_DEVICE_ERROR, "CUDA could not launch a kernel: out of memory");
    }
    check(result, "launch a kernel");
  }

 private:
  Context context_;
  int capability_;
};

}  // namespace
}  // namespace kvx::runtime::cuda

std::shared_ptr<kvx::runtime::Driver> kvx::runtime::openCudaDriver(unsigned index) {
  return std::make_shared<cuda::CudaDriver>(cuda::findDevice(index), static_cast<int>(index));
}

// The C API of libraries and devices: checks handles and struct sizes, and turns failures into
// statuses.
#include "runtime/api/internal.h"
#include "runtime/api/objects.h"
#include "runtime/api/structs.h"
#include "runtime/cache/retention.h"

using namespace kvx::runtime;  // NOLINT(google-build-using-namespace): the C API is global

namespace {

// Refusing here keeps the caller's capture valid, which a refusal by CUDA would not.
Driver& outsideCapture(kvx_device* device, kvx_stream stream, const char* call) {
  Driver& driver = driverOf(device);
  if (driver.isCapturing(stream)) fail(KVX_INVALID_STATE, call, " cannot be captured in a graph");
  return driver;
}

Driver& checkedTransfer(kvx_device* device, const void* onDevice, const char* name,
                        std::size_t bytes, kvx_stream stream) {
  Driver& driver = outsideCapture(device, stream, "an upload or a download");
  const std::string problem = driver.pointerProblem(reinterpret_cast<Address>(onDevice), bytes);
  require(problem.empty(), name, " ", problem);
  return driver;
}

}  // namespace

namespace kvx::runtime {

kvx_device* deviceFor(std::shared_ptr<Driver> driver) {
  return new kvx_device{std::make_shared<Device>(std::move(driver))};
}

Driver& driverOf(kvx_device* device) { return usableDevice(device)->driver(); }

const kvx_abi_library& descriptionOf(const kvx_library* library) {
  return given(library, "library").library->abi();
}

const kvx_abi_layer_class& classOf(const kvx_library* library, std::uint32_t layer) {
  return given(library, "library").library->classOf(layer);
}

std::string targetReasonOf(const kvx_library* library, kvx_device* device) {
  return given(library, "library").library->chooseTarget(driverOf(device)).reason;
}

const kvx_abi_kernel& scanKernelOf(const kvx_library* library, kvx_device* device) {
  return *given(library, "library").library->kernelsFor(driverOf(device), KVX_ABI_SCAN).front();
}

}  // namespace kvx::runtime

const char* kvx_version() { return KVX_VERSION; }

kvx_status kvx_library_load(const char* path, const char* db, kvx_library** library) {
  return guarded([&] {
    kvx_library*& loaded = result(library, "library");
    loaded = new kvx_library{std::make_shared<Library>(&given(path, "path"), db)};
  });
}

kvx_status kvx_library_get_info(const kvx_library* library, kvx_library_info* info) {
  return guarded([&] {
    const Library& loaded = *given(library, "library").library;
    const kvx_abi_library& abi = loaded.abi();
    const kvx_abi_layer_class& first = abi.classes[0];
    writeStruct(info, "info",
                {.name = abi.name,
                 .targets = loaded.targets().c_str(),
                 .warning = loaded.warning() ? loaded.warning()->c_str() : nullptr,
                 .dtype = loaded.dtype(),
                 .layers = abi.layer_count,
                 .q_heads = first.q_heads,
                 .kv_heads = first.kv_heads,
                 .key_dim = first.tensors[KVX_ABI_KEYS].dim,
                 .value_dim = first.tensors[KVX_ABI_VALUES].dim,
                 .query_dim = kvx::queryDimOf(first),
                 .policy = abi.policy ? abi.policy->name : nullptr,
                 .signals = loaded.signals().c_str(),
                 .append_needs_q = abi.policy && abi.policy->reads_attention,
                 .evicts_always = abi.policy && abi.policy->when == KVX_ABI_ALWAYS,
                 .paged = abi.paged,
                 .keeps_one_set = abi.policy && abi.policy->scope == KVX_ABI_ONE_SET});
  });
}

kvx_status kvx_library_get_layer_info(const kvx_library* library, uint32_t layer,
                                      kvx_layer_info* info) {
  return guarded([&] {
    const kvx_abi_library& abi = descriptionOf(library);
    if (layer < abi.layer_count && abi.class_of_layer[layer] == KVX_ABI_NO_CLASS) {
      return writeStruct(info, "info", kvx_layer_info{});
    }
    const kvx_abi_layer_class& described = classOf(library, layer);
    kvx_layer_info known{.sliding_window = described.is_chunked ? 0 : described.window,
                         .has_sinks = described.has_sinks,
                         .scale = described.scale,
                         .softcap = described.softcap,
                         .q_heads = described.q_heads,
                         .kv_heads = described.kv_heads,
                         .key_dim = described.tensors[KVX_ABI_KEYS].dim,
                         .value_dim = described.tensors[KVX_ABI_VALUES].dim,
                         .chunk = described.is_chunked ? described.window : 0,
                         .query_dim = kvx::queryDimOf(described),
                         .exact_first = described.exact_first};
    for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
      const kvx_abi_tensor& tensor = described.tensors[side];
      const bool inBlocks = tensor.residual_kind == KVX_ABI_RESIDUAL_BLOCK;
      known.kept_tokens[side] = inBlocks ? 0 : tensor.residual_tokens;
      known.flush_tokens[side] = inBlocks ? tensor.residual_tokens : tensor.group_tokens;
    }
    writeStruct(info, "info", known);
  });
}

kvx_status kvx_library_get_budget(const kvx_library* library, kvx_budget* budget) {
  return guarded([&] {
    const kvx_abi_library& abi = descriptionOf(library);
    require(abi.policy != nullptr, "library ", abi.name, " has no eviction policy, so no budget");
    writeStruct(budget, "budget", describeBudget(abi.policy->budget));
  });
}

void kvx_library_release(kvx_library* library) { delete library; }

kvx_status kvx_device_open(const char* id, kvx_device** device) {
  return guarded([&] {
    kvx_device*& opened = result(device, "device");
    opened = deviceFor(openDriver(&given(id, "id")));
  });
}

kvx_status kvx_device_open_for(const kvx_library* library, kvx_device** device) {
  return guarded([&] {
    kvx_device*& opened = result(device, "device");
    opened = deviceFor(openDriverFor(*given(library, "library").library));
  });
}

kvx_status kvx_device_get_info(const kvx_device* device, kvx_device_info* info) {
  return guarded([&] {
    const DeviceProperties& properties = usableDevice(device)->driver().properties();
    writeStruct(info, "info",
                {.id = properties.id.c_str(),
                 .name = properties.name.c_str(),
                 .target = properties.target.c_str(),
                 .tensors = properties.tensors,
                 .is_cpu = properties.isCpu ? 1U : 0U});
  });
}

kvx_status kvx_device_wait(kvx_device* device, kvx_stream stream) {
  return guarded([&] { outsideCapture(device, stream, "a wait").wait(stream); });
}

void kvx_device_release(kvx_device* device) {
  if (device && !device->origin.isInherited()) delete device;
}

kvx_status kvx_device_allocate(kvx_device* device, size_t bytes, void** data) {
  return guarded([&] {
    void*& allocated = result(data, "data");
    // NOLINTNEXTLINE(performance-no-int-to-ptr): DLTensor holds device addresses as pointers
    allocated = reinterpret_cast<void*>(usableDevice(device)->allocate(bytes));
  });
}

void kvx_device_free(kvx_device* device, void* data) {
  if (!device || !data || device->origin.isInherited()) return;
  device->device->free(reinterpret_cast<Address>(data));
}

kvx_status kvx_device_upload(kvx_device* device, void* to, const void* from, size_t bytes,
                             kvx_stream stream) {
  return guarded([&] {
    if (bytes == 0) return;
    require(from != nullptr, "the upload's source is NULL");
    checkedTransfer(device, to, "the upload's destination", bytes, stream)
        .upload(reinterpret_cast<Address>(to), from, bytes, stream);
  });
}

kvx_status kvx_device_download(kvx_device* device, void* to, const void* from, size_t bytes,
                               kvx_stream stream) {
  return guarded([&] {
    if (bytes == 0) return;
    require(to != nullptr, "the download's destination is NULL");
    checkedTransfer(device, from, "the download's source", bytes, stream)
        .download(to, reinterpret_cast<Address>(from), bytes, stream);
  });
}

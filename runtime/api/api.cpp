// The C API: checks handles and struct sizes, and turns failures into statuses.
#include "runtime/api/internal.h"
#include "runtime/api/objects.h"
#include "runtime/api/structs.h"
#include "runtime/cache/cache.h"

using namespace kvx::runtime;  // NOLINT(google-build-using-namespace): the C API is global

struct kvx_cache : Cache {
  using Cache::Cache;
  Origin origin;
};

namespace {

Cache& usable(kvx_cache* cache) {
  given(cache, "cache").origin.requireThisProcess("the cache was created");
  return *cache;
}

kvx_cache* handleOfCache(const kvx_sequence& sequence) {
  return static_cast<kvx_cache*>(sequence.cache);
}

Cache& cacheOf(const kvx_sequence* sequence, const char* name = "sequence") {
  return usable(handleOfCache(given(sequence, name)));
}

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
                 .paged = abi.paged});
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
                         .query_dim = kvx::queryDimOf(described)};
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
    const kvx_abi_budget_request& request = abi.policy->budget;
    writeStruct(budget, "budget",
                {.heavy_ratio = request.heavy_ratio,
                 .recent_ratio = request.recent_ratio,
                 .heavy_tokens = request.heavy_tokens,
                 .recent_tokens = request.recent_tokens,
                 .pin_first = request.pin_first,
                 .slack = request.slack,
                 .min_length = request.min_length});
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

kvx_status kvx_cache_create(kvx_library* library, kvx_device* device,
                            const kvx_cache_options* options, kvx_cache** cache) {
  return guarded([&] {
    kvx_cache*& created = result(cache, "cache");
    if (const kvx_abi_library& abi = descriptionOf(library); abi.paged) {
      fail(KVX_INCOMPATIBLE, "library ", abi.name,
           " is for an engine's pool; a cache needs one that was generated without --paged");
    }
    created = new kvx_cache(library->library, usableDevice(device),
                            options ? readStruct(options, "options") : kvx_cache_options{});
  });
}

void kvx_cache_release(kvx_cache* cache) {
  if (cache && !cache->origin.isInherited()) delete cache;
}

void kvx_cache_clear(kvx_cache* cache) {
  if (cache && !cache->origin.isInherited()) cache->clear();
}

kvx_status kvx_sequence_create(kvx_cache* cache, kvx_sequence** sequence) {
  return guarded([&] {
    kvx_sequence*& created = result(sequence, "sequence");
    created = &usable(cache).createSequence();
  });
}

kvx_status kvx_sequence_fork(kvx_sequence* parent, kvx_stream stream, kvx_sequence** child) {
  return guarded([&] {
    kvx_sequence*& forked = result(child, "child");
    forked = &cacheOf(parent, "parent").fork(*parent, stream);
  });
}

kvx_status kvx_sequence_drop(kvx_sequence* sequence, uint32_t tokens, kvx_stream stream) {
  return guarded([&] { cacheOf(sequence).drop(*sequence, tokens, stream); });
}

uint64_t kvx_sequence_length(const kvx_sequence* sequence) {
  return sequence ? sequence->length : 0;
}

void kvx_sequence_release(kvx_sequence* sequence) {
  if (sequence && !handleOfCache(*sequence)->origin.isInherited()) {
    sequence->cache->release(*sequence);
  }
}

kvx_status kvx_sequence_set_budget(kvx_sequence* sequence, const kvx_budget* budget) {
  return guarded([&] {
    Cache& cache = cacheOf(sequence);
    const kvx_budget request = readStruct(budget, "budget");
    require(request.reserved == 0, "budget sets a field that kvx ", KVX_VERSION, " does not know");
    cache.setBudget(*sequence, request);
  });
}

kvx_status kvx_sequence_set_prompt_length(kvx_sequence* sequence, uint32_t tokens) {
  return guarded([&] { cacheOf(sequence).setPromptLength(*sequence, tokens); });
}

kvx_status kvx_sequence_get_rows(const kvx_sequence* sequence, uint32_t layer, uint32_t* rows) {
  return guarded([&] {
    uint32_t& destination = given(rows, "rows");
    destination = cacheOf(sequence).rowsOf(*sequence, layer);
  });
}

kvx_status kvx_cache_plan(kvx_cache* cache, const kvx_plan* plan, kvx_stream stream) {
  return guarded([&] { usable(cache).plan(readStruct(plan, "plan"), stream); });
}

kvx_status kvx_cache_step(kvx_cache* cache, const kvx_step* step, kvx_stream stream) {
  return guarded([&] { usable(cache).run(Action::Step, readStruct(step, "step"), stream); });
}

kvx_status kvx_cache_attend(kvx_cache* cache, const kvx_step* step, kvx_stream stream) {
  return guarded([&] { usable(cache).attend(readStruct(step, "step"), stream); });
}

kvx_status kvx_cache_append(kvx_cache* cache, const kvx_step* step, kvx_stream stream) {
  return guarded([&] { usable(cache).run(Action::Append, readStruct(step, "step"), stream); });
}

kvx_status kvx_sequence_read(kvx_sequence* sequence, const kvx_read* read, kvx_stream stream) {
  return guarded([&] { cacheOf(sequence).read(*sequence, readStruct(read, "read"), stream); });
}

kvx_status kvx_cache_get_stats(kvx_cache* cache, uint32_t layer, kvx_stats* stats) {
  return guarded([&] {
    callersSize(stats, "stats");  // first, since stats reports some errors only once
    writeStruct(stats, "stats", usable(cache).stats(layer));
  });
}

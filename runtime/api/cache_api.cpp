// The C API of caches and their sequences.
#include "runtime/api/internal.h"
#include "runtime/api/objects.h"
#include "runtime/api/structs.h"
#include "runtime/cache/between_steps.h"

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

}  // namespace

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
  return guarded([&] { drop(cacheOf(sequence), *sequence, tokens, stream); });
}

kvx_status kvx_sequence_rewind(kvx_sequence* sequence, uint32_t tokens, kvx_stream stream) {
  return guarded([&] { rewind(cacheOf(sequence), *sequence, tokens, stream); });
}

kvx_status kvx_sequence_export(kvx_sequence* sequence, void* data, size_t capacity,
                               kvx_stream stream, size_t* bytes) {
  return guarded([&] {
    size_t& size = given(bytes, "bytes");
    const std::span to(static_cast<std::byte*>(data), data ? capacity : 0);
    size = exportSequence(cacheOf(sequence), *sequence, to, stream);
  });
}

kvx_status kvx_sequence_import(kvx_cache* cache, const void* data, size_t bytes, kvx_stream stream,
                               kvx_sequence** sequence) {
  return guarded([&] {
    kvx_sequence*& imported = result(sequence, "sequence");
    require(data != nullptr, "data is NULL");
    imported = &usable(cache).importSequence({static_cast<const std::byte*>(data), bytes}, stream);
  });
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

kvx_status kvx_sequence_get_budget(const kvx_sequence* sequence, kvx_budget* budget) {
  return guarded([&] { writeStruct(budget, "budget", cacheOf(sequence).budgetOf(*sequence)); });
}

kvx_status kvx_sequence_set_prompt_length(kvx_sequence* sequence, uint32_t tokens) {
  return guarded([&] { cacheOf(sequence).setPromptLength(*sequence, tokens); });
}

kvx_status kvx_sequence_set_hints(kvx_sequence* sequence, uint32_t layer, const DLTensor* hints,
                                  kvx_stream stream) {
  return guarded([&] { setHints(cacheOf(sequence), *sequence, layer, hints, stream); });
}

kvx_status kvx_sequence_evict(kvx_sequence* sequence, kvx_stream stream) {
  return guarded([&] { evict(cacheOf(sequence), *sequence, stream); });
}

kvx_status kvx_sequence_set_first_keys(kvx_sequence* sequence, uint32_t layer, const DLTensor* keys,
                                       kvx_stream stream) {
  return guarded([&] { setFirstKeys(cacheOf(sequence), *sequence, layer, keys, stream); });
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

kvx_status kvx_cache_plan_graph(kvx_cache* cache, uint64_t* key) {
  return guarded([&] {
    uint64_t& destination = given(key, "key");
    destination = usable(cache).planGraph();
  });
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

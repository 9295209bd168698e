// Stands between the conformance suite and the C API, through the linker's --wrap. Every call is
// first made with each of its allocations failing in turn, and must then report that and change
// nothing. The suite goes on to check the cache against the reference, as if none had failed.
#include <gtest/gtest.h>

#include <format>
#include <functional>
#include <map>
#include <utility>

#include "tests/conformance/environment.h"
#include "tests/soundness/faults.h"

// NOLINTBEGIN(readability-identifier-naming): the linker names them
#define KVX_WRAP(name, ...)                \
  extern "C" decltype(name) __real_##name; \
  extern "C" decltype(std::function(name))::result_type __wrap_##name(__VA_ARGS__)

extern "C" decltype(kvx_cache_get_stats) __real_kvx_cache_get_stats;
extern "C" decltype(kvx_device_wait) __real_kvx_device_wait;

namespace kvx::soundness {
namespace {

constexpr int kMostTries = 4;

struct Known {
  kvx_cache* cache = nullptr;
  std::uint32_t firstLayer = 0;
};
std::map<const void*, Known> known;  // by cache or sequence
std::int64_t hostFailures = 0, deviceFailures = 0;

// What a caller can see of a cache, once the device has given back what it will.
struct State {
  explicit State(const void* handle) {
    if (!handle) return;
    const auto [cache, layer] = known.at(handle);
    kvx_stats stats{.struct_size = sizeof stats};
    conformance::must(__real_kvx_device_wait(conformance::device(), nullptr));
    conformance::must(__real_kvx_cache_get_stats(cache, layer, &stats));
    reservedBytes = stats.reserved_bytes;
    held = {stats.sequences, stats.pages, stats.ring_bytes, stats.ledger_bytes, stats.step_bytes};
    for (const auto& [other, owner] : known) {
      if (owner.cache != cache || other == cache) continue;
      held.push_back(kvx_sequence_length(static_cast<const kvx_sequence*>(other)));
    }
  }

  std::vector<std::uint64_t> held;
  std::uint64_t reservedBytes = 0;
};

// `handle` is the cache or the sequence that the call is about, if any.
template <typename Call>
kvx_status persist(std::string_view name, const void* handle, Call call) {
  const State before(handle);
  Faults& faults = *kvx_test_faults();
  std::uint64_t lastTrail = 0;
  for (std::int64_t allowed = 0, tries = 0;;) {
    faults = {.allowed = allowed};
    const kvx_status status = call();
    const Faults ended = std::exchange(faults, {});
    if (!ended.fired() || status == KVX_OK) return status;
    ++(ended.hostIsFull ? hostFailures : deviceFailures);
    const auto fail = [&](const std::string& what) {
      conformance::stop(std::format("{}, with allocation {} failing on the {}: {}", name, allowed,
                                    ended.hostIsFull ? "host" : "device", what));
    };
    if (status != KVX_OUT_OF_MEMORY) fail(kvx_last_error());
    const State after(handle);
    if (after.held != before.held) {
      fail(testing::PrintToString(before.held) + " became " + testing::PrintToString(after.held));
    }
    // Other calls take only a small slab for their tables, which may stay for the next try.
    const bool growsThePool = name == "kvx_cache_plan" || name == "kvx_sequence_fork";
    if (growsThePool && after.reservedBytes > before.reservedBytes) fail("the pool has grown");
    // What a failed call keeps for reuse shifts the count, so go on only once it repeats itself.
    if (std::exchange(lastTrail, ended.trail) == ended.trail || ++tries == kMostTries) {
      ++allowed;
      tries = 0;
    }
  }
}

// For the calls that cannot report a failure.
template <typename Call>
void starved(Call call) {
  *kvx_test_faults() = {.hostIsFull = true, .deviceIsFull = true};
  call();
  *kvx_test_faults() = {};
}

kvx_status remember(kvx_status status, const void* handle, Known owner) {
  if (status == KVX_OK) known[handle] = owner;
  return status;
}

}  // namespace

#define KVX_PERSIST(name, handle, ...) \
  persist(#name, handle, [&] { return __real_##name(__VA_ARGS__); })

KVX_WRAP(kvx_library_load, const char* path, const char* tuning, kvx_library** library) {
  return KVX_PERSIST(kvx_library_load, nullptr, path, tuning, library);
}
KVX_WRAP(kvx_library_release, kvx_library* library) {
  starved([&] { __real_kvx_library_release(library); });
}
KVX_WRAP(kvx_device_open, const char* id, kvx_device** device) {
  return KVX_PERSIST(kvx_device_open, nullptr, id, device);
}
KVX_WRAP(kvx_device_wait, kvx_device* device, kvx_stream stream) {
  return KVX_PERSIST(kvx_device_wait, nullptr, device, stream);
}
KVX_WRAP(kvx_device_allocate, kvx_device* device, size_t bytes, void** data) {
  return KVX_PERSIST(kvx_device_allocate, nullptr, device, bytes, data);
}
KVX_WRAP(kvx_device_free, kvx_device* device, void* data) {
  starved([&] { __real_kvx_device_free(device, data); });
}
KVX_WRAP(kvx_device_upload, kvx_device* device, void* to, const void* from, size_t bytes,
         kvx_stream stream) {
  return KVX_PERSIST(kvx_device_upload, nullptr, device, to, from, bytes, stream);
}
KVX_WRAP(kvx_device_download, kvx_device* device, void* to, const void* from, size_t bytes,
         kvx_stream stream) {
  return KVX_PERSIST(kvx_device_download, nullptr, device, to, from, bytes, stream);
}

// The suite releases its device last of all.
KVX_WRAP(kvx_device_release, kvx_device* device) {
  starved([&] { __real_kvx_device_release(device); });
  std::cout << std::format("{} failures on the host, {} on the device; {} device objects left\n",
                           hostFailures, deviceFailures, kvx_test_live_objects())
            << std::flush;
  if (hostFailures == 0 || deviceFailures == 0 || kvx_test_live_objects() != 0) std::_Exit(1);
}

KVX_WRAP(kvx_cache_create, kvx_library* library, kvx_device* device,
         const kvx_cache_options* options, kvx_cache** cache) {
  const kvx_status status = KVX_PERSIST(kvx_cache_create, nullptr, library, device, options, cache);
  return remember(status, *cache, {*cache, options ? options->first_layer : 0});
}
KVX_WRAP(kvx_cache_release, kvx_cache* cache) {
  starved([&] { __real_kvx_cache_release(cache); });
  std::erase_if(known, [&](const auto& entry) { return entry.second.cache == cache; });
}
KVX_WRAP(kvx_cache_plan, kvx_cache* cache, const kvx_plan* plan, kvx_stream stream) {
  return KVX_PERSIST(kvx_cache_plan, cache, cache, plan, stream);
}
KVX_WRAP(kvx_cache_step, kvx_cache* cache, const kvx_step* step, kvx_stream stream) {
  return KVX_PERSIST(kvx_cache_step, cache, cache, step, stream);
}
KVX_WRAP(kvx_cache_append, kvx_cache* cache, const kvx_step* step, kvx_stream stream) {
  return KVX_PERSIST(kvx_cache_append, cache, cache, step, stream);
}
KVX_WRAP(kvx_cache_get_stats, kvx_cache* cache, uint32_t layer, kvx_stats* stats) {
  return KVX_PERSIST(kvx_cache_get_stats, cache, cache, layer, stats);
}

KVX_WRAP(kvx_sequence_create, kvx_cache* cache, kvx_sequence** sequence) {
  const kvx_status status = KVX_PERSIST(kvx_sequence_create, cache, cache, sequence);
  return remember(status, *sequence, known.at(cache));
}
KVX_WRAP(kvx_sequence_fork, kvx_sequence* parent, kvx_stream stream, kvx_sequence** child) {
  const kvx_status status = KVX_PERSIST(kvx_sequence_fork, parent, parent, stream, child);
  return remember(status, *child, known.at(parent));
}
KVX_WRAP(kvx_sequence_drop, kvx_sequence* sequence, uint32_t tokens, kvx_stream stream) {
  return KVX_PERSIST(kvx_sequence_drop, sequence, sequence, tokens, stream);
}
KVX_WRAP(kvx_sequence_rewind, kvx_sequence* sequence, uint32_t tokens, kvx_stream stream) {
  return KVX_PERSIST(kvx_sequence_rewind, sequence, sequence, tokens, stream);
}
KVX_WRAP(kvx_sequence_export, kvx_sequence* sequence, void* data, size_t capacity,
         kvx_stream stream, size_t* bytes) {
  return KVX_PERSIST(kvx_sequence_export, sequence, sequence, data, capacity, stream, bytes);
}
KVX_WRAP(kvx_sequence_import, kvx_cache* cache, const void* data, size_t bytes, kvx_stream stream,
         kvx_sequence** sequence) {
  const kvx_status status =
      KVX_PERSIST(kvx_sequence_import, cache, cache, data, bytes, stream, sequence);
  return remember(status, *sequence, known.at(cache));
}
KVX_WRAP(kvx_sequence_evict, kvx_sequence* sequence, kvx_stream stream) {
  return KVX_PERSIST(kvx_sequence_evict, sequence, sequence, stream);
}
KVX_WRAP(kvx_sequence_set_budget, kvx_sequence* sequence, const kvx_budget* budget) {
  return KVX_PERSIST(kvx_sequence_set_budget, sequence, sequence, budget);
}
KVX_WRAP(kvx_sequence_set_prompt_length, kvx_sequence* sequence, uint32_t tokens) {
  return KVX_PERSIST(kvx_sequence_set_prompt_length, sequence, sequence, tokens);
}
KVX_WRAP(kvx_sequence_get_rows, const kvx_sequence* sequence, uint32_t layer, uint32_t* rows) {
  return KVX_PERSIST(kvx_sequence_get_rows, sequence, sequence, layer, rows);
}
KVX_WRAP(kvx_sequence_read, kvx_sequence* sequence, const kvx_read* read, kvx_stream stream) {
  return KVX_PERSIST(kvx_sequence_read, sequence, sequence, read, stream);
}
KVX_WRAP(kvx_sequence_release, kvx_sequence* sequence) {
  starved([&] { __real_kvx_sequence_release(sequence); });
  known.erase(sequence);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace kvx::soundness

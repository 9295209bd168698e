// What an exported sequence holds, inside the envelope of export_format.h:
//
//   the cache      its library's name, type, max_drop and policy, and each layer's geometry and
//   shape the lengths    present, greatest and furthest the host's state of a policy the counts of
//   each head stream, by layer and then by KV head the memory     of each head stream: its ledger,
//   the used rows of its rings, and its pages
//
// Nothing in it depends on the device, or on how the cache has grouped its layers.
#pragma once

#include "runtime/cache/export_format.h"
#include "runtime/cache/plan_state.h"
#include "runtime/memory/transfers.h"

namespace kvx::runtime {

// Gives the export's size. It writes only if `to` is not null.
std::size_t writeExport(const CacheResources& cache, const Sequence& sequence,
                        std::span<std::byte> to, kvx_stream stream);

// An export whose every count has been checked. Its head streams have no addresses yet.
struct CheckedExport {
  HeadStreams streams;
  std::span<const std::byte> memory;
};

// Gives the new `sequence` its lengths and its host's state, and touches no device.
CheckedExport readExport(const CacheResources& cache, std::span<const std::byte> data,
                         Sequence& sequence);
// Once the head streams have their addresses.
void uploadExport(const CacheResources& cache, const CheckedExport& checked, kvx_stream stream);

}  // namespace kvx::runtime

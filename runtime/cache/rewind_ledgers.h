// Rewinds a sequence past tokens that its policy has acted on. Each head stream has then lost a
// different number of them, so the host reads the ledgers to find where each one ends.
#pragma once

#include "runtime/cache/page_owner.h"

namespace kvx::runtime {

// Keeps the tokens whose positions are below `kept`. It waits for `stream`.
void rewindLedgers(const CacheResources& cache, const PageOwner& pages, HeadStreams streams,
                   std::uint32_t kept, kvx_stream stream);

}  // namespace kvx::runtime

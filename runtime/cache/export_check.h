// Holds an exported sequence's counts against all that kernels and the planner take for granted.
// Codes, scales and signals are only numbers to them, and may be anything.
#pragma once

#include "runtime/cache/head_stream.h"
#include "runtime/cache/plan_state.h"

namespace kvx::runtime {

// Each slot's word in its ledger's array of positions: [layer of the cache][KV head][slot].
using Positions = std::vector<std::vector<std::vector<std::int32_t>>>;

// One head stream's counts against each other.
void checkCounts(const ClassLayout& layout, const kvx_abi_header& header);
// The head streams against their ledgers, each other, and what the host knows of the sequence.
void checkStreams(const Layers& layers, const Sequence& sequence, const HeadStreams& streams,
                  const Positions& positions);

}  // namespace kvx::runtime

// Runs a trace through a cache, and measures what the compression cost.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvx/kvx.h"
#include "tools/run/trace.h"

namespace kvx::tools {

// A run of tokens that go in `chunk` at a time.
struct Phase {
  uint32_t begin = 0;
  uint32_t end = 0;
  uint32_t chunk = 1;

  [[nodiscard]] uint32_t tokens() const { return end - begin; }
  [[nodiscard]] uint32_t steps() const { return end > begin ? 1 + (tokens() - 1) / chunk : 0; }
};

struct Replay {
  std::vector<float> out;            // [tokens, q_heads, value_dim]
  std::vector<float> keys, values;   // [kv_heads, tokens, dim], zero where not kept
  std::vector<uint8_t> kept;         // [kv_heads, tokens]
  std::vector<double> microseconds;  // of each phase, by the host's clock
  uint64_t pageBytes = 0;
  uint64_t ringBytes = 0;
  uint64_t ledgerBytes = 0;
  std::string target, targetReason;
  std::string schedule;  // of the last step
  kvx_tuning tuning = KVX_TUNING_DEFAULT;
};

Replay replay(kvx_library* library, kvx_device* device, uint32_t layer, const Trace& trace,
              const std::vector<Phase>& phases);

struct OutputError {
  double relative = 0;
  uint32_t comparedTokens = 0;  // a long phase is sampled evenly
};

// Against float64 attention over the uncompressed trace. The phase must have a token.
OutputError outputError(const kvx_library_info& model, const kvx_layer_info& layer,
                        const Trace& trace, const Replay& result, const Phase& phase);

// Of the kept rows of decoded keys or values, against the trace's.
double cacheError(const std::vector<float>& decoded, const std::vector<float>& original,
                  const std::vector<uint8_t>& kept, uint32_t heads);

}  // namespace kvx::tools

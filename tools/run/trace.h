// One layer's inputs for one sequence, checked against a library.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "kvx/kvx.h"

namespace kvx::tools {

struct Trace {
  static constexpr uint32_t kMaxTokens = 1 << 24;

  uint32_t tokens = 0;
  std::vector<float> q, k, v;  // [tokens, heads, dim], rounded to the library's type
  std::vector<float> sinks;    // [q_heads], or empty
  std::vector<float> hints;    // [tokens], or empty
};

Trace readTrace(const std::filesystem::path& path, const kvx_library_info& model,
                const kvx_layer_info& layer);

}  // namespace kvx::tools

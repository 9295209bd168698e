// The attention geometry of a model.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "dsl/resolve/spec.h"

namespace kvx {

// How one layer attends.
struct Attention {
  int qHeads = 0, kvHeads = 0;
  int headDim = 0;
  std::optional<int> valueDim;  // absent: headDim
  bool sinks = false;
  int window = 0;              // the sliding window; 0: none
  bool isChunked = false;      // the window does not slide, but starts at each multiple of its size
  float softcap = 0;           // 0: none
  std::optional<float> scale;  // absent: 1 / sqrt(the channels of a query)

  [[nodiscard]] int valueChannels() const { return valueDim.value_or(headDim); }
  bool operator==(const Attention&) const = default;
};

struct Model {
  std::string source;  // the file it came from, for messages
  // By the model's own numbers. Nothing stands for a layer with no KV cache of its own.
  std::vector<std::optional<Attention>> layers;
  FloatType dtype = FloatType::F16;
  bool isLatent = false;  // as in LayerSpec

  [[nodiscard]] bool hasCache() const {
    return std::ranges::any_of(layers, [](const auto& layer) { return layer.has_value(); });
  }
};

}  // namespace kvx

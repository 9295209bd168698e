// The attention geometry of a model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dsl/resolve/spec.h"

namespace kvx {

// What may differ from layer to layer.
struct Attention {
  int window = 0;              // the sliding window; 0: none
  float softcap = 0;           // 0: none
  std::optional<float> scale;  // absent: 1 / sqrt(headDim)

  bool operator==(const Attention&) const = default;
};

struct Model {
  std::string source;             // the file it came from, for messages
  std::vector<Attention> layers;  // those that have a cache
  int qHeads = 0, kvHeads = 0;
  int headDim = 0;
  std::optional<int> valueDim;  // absent: headDim
  FloatType dtype = FloatType::F16;
  bool sinks = false;
};

}  // namespace kvx

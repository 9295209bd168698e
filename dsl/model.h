// The attention geometry of a model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dsl/spec.h"

namespace kvx {

struct Model {
  std::string source;        // the file it came from, for messages
  std::vector<int> windows;  // one for each layer that has a cache; 0: none
  int qHeads = 0, kvHeads = 0;
  int headDim = 0, valueDim = 0;
  FloatType dtype = FloatType::F16;
  float softcap = 0;           // 0: none
  std::optional<float> scale;  // absent: 1 / sqrt(headDim)
  bool sinks = false;
};

}  // namespace kvx

// Where a sliding window starts, in slots.
#pragma once

#include "codegen/kernels/source/head_stream.h"

namespace kvx::ir {

// No earlier slot is in the window that ends before slot `end`. A repack pads pages with dead
// slots, so under a policy that frees, only the step's own tokens, from `length` on, can be counted
// back.
inline I32 windowStart(const LayerSpec& layer, I32 window, I32 length, I32 end) {
  if (layer.window == 0) return 0;
  const I32 start = max(end - window, 0);
  const bool repacks = layer.eviction && !layer.eviction->simulates;
  return repacks ? select(start >= length, start, I32(0)) : start;
}

}  // namespace kvx::ir

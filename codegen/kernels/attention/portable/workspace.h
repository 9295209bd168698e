// What attention without tensor cores keeps in its workspace, as byte offsets.
#pragma once

#include <algorithm>

#include "codegen/ir/machine.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx {

struct PortableWorkspace {
  PortableWorkspace(const PageLayout& layout, int queries)
      : sweepTokens(layout.stripTokens == kTile && layout.tokens % (2 * kTile) == 0
                        ? 2 * kTile
                        : layout.stripTokens),
        tokenBytes(4 * queries),
        quarterBytes((sweepTokens + 2) * tokenBytes),
        weights(std::max(4 * quarterBytes, partialBytes(layout, queries))),
        flag(weights + std::max(sweepTokens, kLanes) * tokenBytes),
        bytes(flag + 4) {}

  int sweepTokens;   // that share an update of the softmax
  int tokenBytes;    // a float for each query
  int quarterBytes;  // of the dots over a quarter of the channels, skewed against bank conflicts
  // The dots come first, and between sweeps the partial result takes their place.
  int weights, flag, bytes;
};

}  // namespace kvx

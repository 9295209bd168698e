// What attention without tensor cores keeps in its workspace, as byte offsets.
#pragma once

#include "codegen/kernels/shared_plan.h"

namespace kvx {

struct PortablePlan {
  PortablePlan(const PageLayout& layout, int queries)
      : sweepTokens(layout.stripTokens == kTile && layout.tokens % (2 * kTile) == 0
                        ? 2 * kTile
                        : layout.stripTokens),
        tokenBytes(4 * queries),
        quarterBytes((sweepTokens + 2) * tokenBytes),
        dots(partialBytes(layout, queries)),
        weights(dots + 4 * quarterBytes),
        flag(weights + sweepTokens * tokenBytes),
        bytes(flag + 4) {}

  int sweepTokens;   // that share an update of the softmax
  int tokenBytes;    // a float for each query
  int quarterBytes;  // of the dots over a quarter of the channels, skewed against bank conflicts
  // The partial result comes first.
  int dots, weights, flag, bytes;
};

}  // namespace kvx

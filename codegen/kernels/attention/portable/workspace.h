// What attention without tensor cores keeps in its workspace, as byte offsets.
#pragma once

#include <algorithm>

#include "codegen/ir/machine.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx {

struct PortableWorkspace {
  // The lanes that share a token have a quarter of a key each, and an eighth of a latent.
  static constexpr int kKeyParts = 4, kLatentParts = 8;

  PortableWorkspace(const LayerSpec& layer, const PageLayout& layout, int queries)
      : sweepTokens(layout.stripTokens == kTile && layout.tokens % (2 * kTile) == 0
                        ? 2 * kTile
                        : layout.stripTokens),
        tokenBytes(4 * queries),
        parts(kKeyParts + (layer.isLatent ? kLatentParts : 0)),
        partBytes((sweepTokens + 2) * tokenBytes),
        weights(std::max(parts * partBytes, partialBytes(layout, queries))),
        flag(weights + std::max(sweepTokens, kLanes) * tokenBytes),
        bytes(flag + 4) {}

  int sweepTokens;  // that share an update of the softmax
  int tokenBytes;   // a float for each query
  int parts;        // of the channels, each with dots of its own
  int partBytes;    // skewed against bank conflicts
  // The dots come first, and between sweeps the partial result takes their place.
  int weights, flag, bytes;
};

// Whether each side of a sweep is loaded while the other is multiplied. The words are then in
// registers, which no loop can index, so the code is much longer. Keys with a scale for each
// channel would take too many.
inline bool fetchesAhead(const LayerSpec& layer, const PageLayout& layout, const Target& target) {
  constexpr int kMostBytes = 6 << 10;
  const int tokens = PortableWorkspace(layer, layout, 1).sweepTokens;
  return target.unrolls && !layer.isLatent && layout.keys.scaling != Scaling::Columns &&
         layout.bytes / layout.tokens * tokens <= kMostBytes;
}

}  // namespace kvx

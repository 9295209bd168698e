// The rule for which tokens a query sees: its own token and the earlier ones, as far back as any
// sliding window reaches, or to the start of its chunk. Every kernel takes the rule from here.
#pragma once

#include "codegen/ir/values.h"

namespace kvx::ir {

class Visibility {
 public:
  // `window` may be KVX_ABI_NO_WINDOW even where the layer has one.
  Visibility(const LayerSpec& layer, I32 window) : layer_(layer), window_(window) {}

  // The oldest position that the last of `tokens` tokens sees.
  [[nodiscard]] I32 oldest(I32 tokens) const {
    if (layer_.isChunked) return max(tokens - 1, 0) / window_ * window_;
    return layer_.window > 0 ? max(tokens - window_, 0) : I32(0);
  }

  // `query` and `key` are positions, and not slots.
  [[nodiscard]] Bool sees(I32 query, I32 key) const {
    return layer_.window > 0 ? within(key, oldest(query + 1), query + 1) : key <= query;
  }

  // The first query that is too late to see the key, or `end` if that comes first. All three count
  // from position `origin`.
  [[nodiscard]] I32 endOfViewers(I32 origin, I32 key, I32 end) const {
    if (layer_.isChunked) return key + min(end - key, window_ - (origin + key) % window_);
    return layer_.window > 0 ? key + min(end - key, window_) : end;
  }

  // The token in slot `end - 1` sees no slot before the result. A repack pads pages with holes, so
  // under a policy that frees tokens, a distance in slots can exceed the distance in positions. The
  // sliding window is then counted back only over the step's own tokens, which start at slot
  // `length` and at `position`. Under any policy, the slots that a window has left are removed.
  [[nodiscard]] I32 firstSlot(I32 length, I32 position, I32 end) const {
    const I32 first = layer_.isChunked && layer_.eviction
                          ? max(oldest(end - length + position) - position + length, 0)
                          : oldest(end);
    return layer_.window > 0 && layer_.freesEvicted() ? select(first >= length, first, I32(0))
                                                      : first;
  }

 private:
  const LayerSpec& layer_;
  I32 window_;
};

}  // namespace kvx::ir

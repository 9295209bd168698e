// One warp chooses the mean that is taken out of a run of tokens, and leaves it with its tile.
//
// With no policy, a run has its own mean. Under a policy tokens move between pages, and keep their
// codes only if both pages have the same mean. So a run shares an earlier mean unless it has
// drifted from that one, as a large constant does under RoPE.
#pragma once

#include "codegen/kernels/store/staged_tile.h"

namespace kvx::ir {

class Means {
 public:
  Means(const KernelContext& context, const Source& source, Side side, const StagedTile& tile);

  // For the slots from `first`, whose rows are exact.
  void find(I32 first) const;
  // For the slots from `first` of a page that is being repacked.
  void inherit(I32 first, const Origins& origins) const;
  // A bit for each of the 16 slots from `first`, which is set if its token had another mean.
  [[nodiscard]] I32 strangers(I32 first, const Origins& origins) const;
  void storeIn(Address page, I32 slot) const;

 private:
  void average(I32 first) const;
  void shareUnlessDrifted(I32 first) const;

  const KernelContext& context_;
  const Source& source_;
  const Team& team_;
  const TensorLayout& tensor_;
  const StagedTile& tile_;
  int tokens_;  // of a run
};

}  // namespace kvx::ir

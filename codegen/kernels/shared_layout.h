// What a step keeps in a thread block's shared memory, as byte offsets.
#pragma once

#include <array>

#include "abi/schedule.h"
#include "codegen/layout/page_layout.h"
#include "codegen/targets/target.h"

namespace kvx {

// Floats between two queries' rows. A partial result's row ends with its running maximum and
// its sum of weights.
inline int queryStride(const TensorLayout& tensor) { return tensor.paddedDim + 4; }

inline int partialBytes(const PageLayout& layout, int queries) {
  return queries * queryStride(layout.values) * 4;
}

struct SharedLayout {
  // A kernel that does not attend has no queries.
  SharedLayout(const LayerSpec& layer, const Target& target, const Schedule& schedule);

  int records = 0;
  int flags = 0;  // two words
  int mbarriers = 0, mbarriersOfWarp = 0;
  int queries = 0, codedQueries = 0;  // for exact keys and for coded ones, which may be the same
  int latentQueries = 0, codedLatentQueries = 0;  // their channels for a latent, likewise
  std::array<int, 2> levelTables{};               // which may be the same
  std::array<bool, 2> hasPairTable{};
  // Each warp's workspace serves in turn its flush, its buffers of pages and its partial result.
  // Warps that share pages use all the workspaces together, as SharedSweeps or ChannelSlices says.
  int workspaces = 0, workspaceBytes = 0;
  // Each warp also has scratch, for what attention needs while the page buffers are in use.
  int scratch = 0, scratchBytes = 0;
  // Where a warp decodes into registers, its workspace also has a copy of a page's scales and
  // offsets, this far in.
  std::array<int, 2> prepared{};
  int bytes = 0;
};

}  // namespace kvx

// What a step keeps in a block's shared memory, as byte offsets.
#pragma once

#include <array>

#include "codegen/layout/page_layout.h"
#include "codegen/schedule.h"
#include "codegen/targets/target.h"

namespace kvx {

// Floats between two queries' rows. A partial result's row ends with its top logit and its sum.
inline int queryStride(const TensorLayout& tensor) { return tensor.paddedDim + 4; }

inline int partialBytes(const PageLayout& layout, int queries) {
  return queries * queryStride(layout.values) * 4;
}

struct SharedPlan {
  // A kernel that does not attend has no queries.
  SharedPlan(const PageLayout& layout, const Target& target, const Schedule& schedule);

  int records = 0;
  int flags = 0;  // two words
  int signals = 0;
  int queries = 0, rotatedQueries = 0;
  std::array<int, 2> levelTables{};
  // Each warp's workspace serves in turn its flush, its ring of pages and its partial result.
  int workspaces = 0, workspaceBytes = 0;
  // Each warp's, for what attention needs while the ring is in use.
  int scratch = 0, scratchBytes = 0;
  int bytes = 0;
};

}  // namespace kvx

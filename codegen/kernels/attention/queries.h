// An item's query tile: which queries it holds, what each may see, and their rows in shared memory.
#pragma once

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/rotation.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

// A query's place in the step's tensors. Places past the step's end repeat its last query.
struct QueryPlace {
  QueryPlace(const KernelContext& context, const Item& item, I32 indexInTile);
  [[nodiscard]] Address address(const KernelContext& context) const;

  Bool exists;
  I32 token, row, head;
};

struct Queries {
  Queries(const PageLayout& layout, const SharedLayout& shared, int count);

  // Loading and staging are separate calls, so that other loads can start between them.
  [[nodiscard]] std::vector<F32> load(const KernelContext& context, const Item& item) const;
  // The whole thread block must call this, and then synchronize.
  void stage(const KernelContext& context, const std::vector<F32>& loaded) const;

  static Slots visibleTo(const Pass& pass, I32 indexInTile);

  int count;
  Rows plain;
  Rows rotated;  // for coded keys
};

}  // namespace kvx::ir

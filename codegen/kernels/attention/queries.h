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

// A thread's share of the channels with which `count` queries from `first` meet one side. They are
// loaded at once, and can be stored later.
class QueryChannels {
 public:
  QueryChannels(const KernelContext& context, const Item& item, Side side, int first, int count);
  void store(const Rows& rows) const;

 private:
  const Team& team_;
  int count_, dim_;
  std::vector<F32> loaded_;
};

struct Queries {
  Queries(const PageLayout& layout, const SharedLayout& shared, int count);

  // The whole thread block must call this, and then synchronize.
  void stage(const KernelContext& context, const Item& item) const;

  static Slots visibleTo(const Pass& pass, I32 indexInTile);

  int count;
  Rows plain;
  Rows rotated;                // for coded keys
  Rows latent, rotatedLatent;  // the channels that meet a latent
};

}  // namespace kvx::ir

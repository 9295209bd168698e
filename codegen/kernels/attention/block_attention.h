// Takes a thread block from an item's queries to partial results in its workspaces, which
// mergePartials then merges. The whole thread block makes each call.
#pragma once

#include <memory>

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

class BlockAttention {
 public:
  // Reads the item's records again, so that they have held no registers so far.
  using NewPass = llvm::function_ref<const Pass&()>;

  virtual ~BlockAttention() = default;

  // Does what needs only the item. The thread block synchronizes afterwards.
  virtual void anticipate(const Item& /*item*/, const PageSource& /*pages*/) {}
  // Asks for the first pages, once the flush has left the workspaces.
  virtual void start(const Pass& /*pass*/) {}
  virtual void attend(NewPass newPass) = 0;
};

// Each warp takes its own pages, for all the queries, and leaves a partial result of its own.
std::unique_ptr<BlockAttention> attendByWarps(const KernelContext& context,
                                              const Schedule& schedule, const SharedLayout& shared,
                                              Access access);
// Each warp takes its own queries, for all the pages, and together they leave one partial result.
std::unique_ptr<BlockAttention> attendTogether(const KernelContext& context,
                                               const Schedule& schedule, const SharedLayout& shared,
                                               Access access);

// Each warp takes its own channels, for all the pages and queries. They too leave one partial
// result.
std::unique_ptr<BlockAttention> attendByChannels(const KernelContext& context,
                                                 const Schedule& schedule,
                                                 const SharedLayout& shared, Access access);

// The warps decode each page together, and the subgroups divide the tiles of its products. They
// leave one partial result.
std::unique_ptr<BlockAttention> attendCooperatively(const KernelContext& context,
                                                    const Schedule& schedule,
                                                    const SharedLayout& shared, Access access);

// Whichever of these the schedule asks for.
std::unique_ptr<BlockAttention> blockAttentionFor(const KernelContext& context,
                                                  const Schedule& schedule,
                                                  const SharedLayout& shared, Access access);

// The whole thread block calls this once, before its first item.
void stageLevelTables(const KernelContext& context, const Schedule& schedule,
                      const SharedLayout& shared);

}  // namespace kvx::ir

// The two kernels of a step on an engine's pool. One writes and the next attends, since a request
// may read a block that another fills in the same step.
#include <deque>

#include "codegen/kernels/arrival.h"
#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/merge.h"
#include "codegen/kernels/item_loop.h"
#include "codegen/kernels/paged/paged_kernels.h"
#include "codegen/kernels/source/engine_pool.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/kernels/store/flush.h"

namespace kvx {
namespace ir {
namespace {

// Whether the step's rows overwrite none that its flush or its attention reads.
Bool tailHasRoom(const PagedStep& step, Side side) {
  if (longestResidual(step.layout[side]) == 0) return true;
  const I32 flushed = step.flushed(side);
  return (flushed == step.length()) | (step.newLength() - flushed <= step.tailRows());
}

// A tail that is long enough gets every row, since an engine may share it at any position.
void storeTail(const PagedStep& step, Side side, I32 thread, I32 threads) {
  if (longestResidual(step.layout[side]) == 0) return;
  copyRows(
      step.layout[side], step.newLength(), min(step.item.tokens, step.tailRows()), thread, threads,
      [&](I32 slot) { return step.stepRow(side, slot); },
      [&](I32 slot) { return step.tailRow(side, slot); });
}

void storeFirstRows(const PagedStep& step, Side side, I32 thread, I32 threads) {
  if (step.layer.exactFirst == 0) return;
  const I32 end = min(step.newLength(), step.layer.exactFirst);
  copyRows(
      step.layout[side], end, max(end - step.length(), 0), thread, threads,
      [&](I32 slot) { return step.stepRow(side, slot); },
      [&](I32 slot) { return step.firstRow(side, slot); });
}

struct PoolPass {
  PoolPass(const KernelContext& context, Address records, const PoolArguments& pool)
      : step(context, records, pool), pass(step, step, hook) {}

  const PagedStep step;
  const AttentionHook hook;
  const Pass pass;
};

class PagedKernel {
 public:
  PagedKernel(const LayerSpec& layer, const Target& target, const Schedule& schedule)
      : schedule_(schedule),
        layout_(layer),
        shared_(layer, target, schedule),
        inputs_(arguments_),
        team_(target, schedule.warps),
        context_{layer, layout_, inputs_, team_},
        records_(Address::shared(shared_.records)) {}

  Launch buildWrite() {
    forEachItem(context_, records_, [&](const Item& /*item*/, Address at) {
      team_.renewLane();
      stageRecords(context_, at, {}, records_);
      when(stores(step()), [&] {
        storeRows(step());
        when(
            Item(records_).tokens <= kFewTokens, [&] { writePages(FlushSize::Few); },
            [&] { writePages(FlushSize::Many); });
      });
    });
    return launch();
  }

  Launch buildAttend() {
    const auto attention = blockAttentionFor(context_, schedule_, shared_, Access::Plain);
    stageLevelTables(context_, schedule_, shared_);
    forEachItem(context_, records_, [&](const Item& item, Address at) {
      team_.renewLane();
      stageRecords(context_, at, {}, records_, [&] {
        attention->anticipate(
            item, EnginePool(context_.layer, layout_, arguments_.pool, item.owner, item.kvHead, 0));
      });
      attention->start(newPass());
      announcePiece(newPass(), arguments_, schedule_);
      attention->attend([&]() -> const Pass& { return newPass(); });
      syncBlock();
      if (schedule_.sharesPages()) team_.renewLane();
      const Bool finishes = mergePartials(newPass(), arguments_, schedule_, shared_);
      storeTailLate(step(), finishes & ((arguments_.flags & int{KVX_ABI_ONLY_ATTENDS}) == 0));
    });
    return launch();
  }

 private:
  [[nodiscard]] Launch launch() const { return {team_.threads, shared_.bytes, schedule_.blocks}; }
  [[nodiscard]] PagedStep step() const { return {context_, records_, arguments_.pool}; }
  const Pass& newPass() { return passes_.emplace_back(context_, records_, arguments_.pool).pass; }

  [[nodiscard]] Bool stores(const PagedStep& step) const {
    return step.blockOf(step.newLength() - 1) != arguments_.nullBlock;
  }

  void storeRows(const PagedStep& step) const {
    const I32 threads = step.item.flushParts * team_.threads;
    for (const Side side : {kKeys, kValues}) {
      // The sides start at different warps, so that one token's rows are copied at the same time.
      const I32 thread = step.item.flushPart * team_.threads +
                         (team_.thread + (team_.threads - side * kLanes)) % team_.threads;
      storeFirstRows(step, side, thread, threads);
      when(tailHasRoom(step, side), [&] { storeTail(step, side, thread, threads); });
    }
  }

  void writePages(FlushSize size) const {
    const PagedStep now = step();
    flushSlots(now, now, Address::shared(team_.warp * shared_.workspaceBytes + shared_.workspaces),
               size, [&](Side side) -> Slots {
                 return {now.written(side, now.length()), now.written(side, now.newLength())};
               });
  }

  void storeTailLate(const PagedStep& step, Bool finishesTile) const {
    when(finishesTile & !(tailHasRoom(step, kKeys) & tailHasRoom(step, kValues)), [&] {
      const Address flag = Address::shared(shared_.flags + 4);
      when(arrivesLast(team_, step.item.record, step.item.finishers, flag), [&] {
        for (const Side side : {kKeys, kValues}) {
          when(stores(step) & !tailHasRoom(step, side),
               [&] { storeTail(step, side, team_.thread, team_.threads); });
        }
      });
    });
  }

  const Schedule& schedule_;
  const PageLayout layout_;
  const SharedLayout shared_;
  const PagedStepArguments arguments_;
  const Inputs inputs_;
  Team team_;
  const KernelContext context_;
  const Address records_;
  std::deque<PoolPass> passes_;
};

}  // namespace
}  // namespace ir

KernelModule buildPagedWriteKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                   const Target& target, const Schedule& schedule) {
  ir::Kernel kernel(context);
  const ir::Launch launch = ir::PagedKernel(layer, target, schedule).buildWrite();
  return kernel.finish("kvx_paged_write", launch);
}

KernelModule buildPagedAttendKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                    const Target& target, const Schedule& schedule) {
  ir::Kernel kernel(context);
  const ir::Launch launch = ir::PagedKernel(layer, target, schedule).buildAttend();
  return kernel.finish("kvx_paged_attend", launch);
}

}  // namespace kvx

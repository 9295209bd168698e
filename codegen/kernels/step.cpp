// The step kernel, and the append kernel, which is a step without attention.
#include <deque>

#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/merge.h"
#include "codegen/kernels/eviction/observation.h"
#include "codegen/kernels/item_loop.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/store/commit.h"
#include "codegen/kernels/store/flush.h"

namespace kvx {
namespace ir {
namespace {

// Joins attention to kvx's own cache, and to any policy.
struct OwnPass {
  OwnPass(const KernelContext& context, Address records)
      : step(context, records),
        hook(context.layer.eviction ? std::make_unique<PolicyHook>(step)
                                    : std::make_unique<AttentionHook>()),
        pass(step, step, *hook) {}

  const Step step;
  const std::unique_ptr<AttentionHook> hook;
  const Pass pass;
};

// Pages must not push the logits that a policy is about to read out of the device's cache.
Access pageAccess(const LayerSpec& layer) {
  return leavesLogits(layer) ? Access::Streaming : Access::Plain;
}

class StepKernel {
 public:
  StepKernel(const LayerSpec& layer, const Target& target, const Schedule& schedule)
      : schedule_(schedule),
        layout_(layer),
        shared_(layer, target, schedule),
        inputs_(arguments_),
        team_(target, schedule.warps),
        context_{layer, layout_, inputs_, team_},
        records_(Address::shared(shared_.records)),
        workspace_(Address::shared(team_.warp * shared_.workspaceBytes + shared_.workspaces)) {
    if (attends()) attention_ = blockAttentionFor(context_, schedule, shared_, pageAccess(layer));
  }

  Launch build() {
    if (attends()) stageLevelTables(context_, schedule_, shared_);
    forEachItem(context_, records_, [&](const Item& item, Address at) {
      team_.renewLane();
      stageRecords(context_, at, recordsToStage(context_, item), records_, [&] {
        if (attends()) attention_->anticipate(item, PageTable(context_, item));
      });
      when(isAsPlanned(step()), [&] { takeStep(); });
    });
    return {team_.threads, shared_.bytes, schedule_.blocks};
  }

 private:
  [[nodiscard]] bool attends() const { return schedule_.queries > 0; }

  // With a policy, the step kernel only attends. The append kernel stores the step once the policy
  // has chosen.
  [[nodiscard]] bool stores() const { return !attends() || !context_.layer.eviction; }

  [[nodiscard]] Bool isAskedToStore() const {
    return attends() ? (arguments_.flags & int{KVX_ABI_ONLY_ATTENDS}) == 0 : Bool(true);
  }

  // Each phase reads the records again, so that they hold no registers in between.
  [[nodiscard]] Step step() const {
    return {context_, records_, context_.layer.eviction && !attends()};
  }
  const Pass& newPass() { return passes_.emplace_back(context_, records_).pass; }

  void takeStep() {
    const auto flushes = [&] {
      return stores() ? Item(records_).flushes() & isAskedToStore() : Bool(false);
    };
    when(flushes(), [&] { flush(step(), workspace_, flushSizeOf(team_.target, schedule_)); });
    const Bool attending = attends() ? Item(records_).attends() : Bool(false);
    when(attending, [&] {
      attention_->start(newPass());
      announcePiece(newPass(), arguments_, schedule_);
    });
    when(attending, [&] { attention_->attend([&]() -> const Pass& { return newPass(); }); });
    when(flushes(), [&] { storeRowsEarly(step()); });
    syncBlock();
    if (schedule_.sharesPages()) team_.renewLane();
    Var<Bool> finishes = true;
    when(attending, [&] { finishes = mergePartials(newPass(), arguments_, schedule_, shared_); });
    if (stores())
      when(isAskedToStore() & finishes,
           [&] { finishStep(step(), Address::shared(shared_.flags + 4)); });
  }

  const Schedule& schedule_;
  const PageLayout layout_;
  const SharedLayout shared_;
  const StepArguments arguments_;
  const Inputs inputs_;
  Team team_;
  const KernelContext context_;
  const Address records_, workspace_;
  std::deque<OwnPass> passes_;
  std::unique_ptr<BlockAttention> attention_;
};

KernelModule build(mlir::MLIRContext& context, llvm::StringRef name, const LayerSpec& layer,
                   const Target& target, const Schedule& schedule) {
  Kernel kernel(context);
  const Launch launch = StepKernel(layer, target, schedule).build();
  return kernel.finish(name, launch);
}

}  // namespace
}  // namespace ir

KernelModule buildStepKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target, const Schedule& schedule) {
  return ir::build(context, "kvx_step", layer, target, schedule);
}

KernelModule buildAppendKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                               const Target& target, const Schedule& schedule) {
  return ir::build(context, "kvx_append", layer, target, schedule);
}

}  // namespace kvx

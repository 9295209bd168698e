// The step kernel, and the append kernel, which is a step without attention.
#include "codegen/kernels/attention/edges.h"
#include "codegen/kernels/attention/level_table.h"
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
        shared_(layout_, target, schedule),
        inputs_(arguments_),
        team_(target, schedule.warps),
        context_{layer, layout_, inputs_, team_},
        records_(Address::shared(shared_.records)),
        workspace_(Address::shared(team_.warp * shared_.workspaceBytes + shared_.workspaces)),
        queries_(layout_, shared_, schedule.queries),
        pipeline_(context_, schedule.stages, pageAccess(layer), workspace_,
                  Address::shared(team_.warp * (8 * schedule.stages) + shared_.mbarriers)) {}

  Launch build() {
    if (attends()) {
      for (const Side side : {kKeys, kValues}) {
        stageLevelTable(context_, side, Address::shared(shared_.levelTables[side]));
      }
    }
    forEachItem(context_, records_, [&](const Item& item, Address at) {
      team_.renewLane();
      stageRecords(context_, at, recordsToStage(context_, item), records_, [&] {
        if (!attends()) return;
        pipeline_.lookUp(PageTable(context_, item), item.pageBegin + team_.warp, team_.warps);
        queries_.stage(context_, queries_.load(context_, item));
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

  // Each phase reads the records again, so that they hold no registers in between.
  [[nodiscard]] Step step() const {
    return {context_, records_, context_.layer.eviction && !attends()};
  }
  [[nodiscard]] OwnPass ownPass() const { return {context_, records_}; }

  void takeStep() {
    const Bool flushes = stores() ? Item(records_).flushes() : Bool(false);
    when(flushes, [&] { flush(step(), workspace_, attends() ? FlushSize::Few : FlushSize::Many); });
    const Bool attending = attends() ? Item(records_).attends() : Bool(false);
    when(attending, [&] {
      startPages();
      announcePiece(ownPass().pass, arguments_, schedule_);
    });
    when(flushes, [&] { storeRowsEarly(step()); });
    when(attending, [&] { attend(); });
    syncBlock();
    Var<Bool> finishes = true;
    when(attending,
         [&] { finishes = mergePartials(ownPass().pass, arguments_, schedule_, shared_); });
    if (stores()) when(finishes, [&] { finishStep(step(), Address::shared(shared_.flags + 4)); });
  }

  [[nodiscard]] PageRange pagesOf(const Pass& now) const {
    const Slots full = fullPages(now, queries_.count);
    const auto stretched = [&](I32 page) {
      if (!context_.layer.eviction) return page;
      const F32 ratio = toFloat(full.end) / toFloat(max(now.item.expectedPages, 1));
      return truncate(toFloat(page) * ratio);
    };
    return {max(stretched(now.item.pageBegin), full.begin) + team_.warp,
            select(now.item.isLastPiece(), full.end, min(stretched(now.item.pageEnd), full.end)),
            team_.warps};
  }

  void startPages() {
    const OwnPass now = ownPass();
    const PageRange range = pagesOf(now.pass);
    // Only the device knows where a sliding window starts, and what a policy has left.
    const bool mayMove = context_.layer.window > 0 || context_.layer.eviction;
    when(mayMove ? range.first != now.step.item.pageBegin + team_.warp : Bool(false),
         [&] { pipeline_.lookUp(now.step, range.first, range.stride); });
    pipeline_.start(range);
  }

  void attend() {
    const OwnPass now = ownPass();
    const auto attention = team_.target.hasMma() ? attendOnTensorCores(now.pass, queries_, shared_)
                                                 : attendPortably(now.pass, queries_, shared_);
    attendEdges(now.pass, queries_.count, *attention);
    const OwnPass later = ownPass();
    attention->attendPages(pipeline_, later.pass, pagesOf(later.pass));
    team_.syncLanes();
    const Rows partial{workspace_, queryStride(layout_.values)};
    attention->writePartial(partial);
    if (layout_.values.spec->rotation) team_.syncLanes();
    rotateInPlace(layout_.values, team_, partial, queries_.count);
  }

  const Schedule& schedule_;
  const PageLayout layout_;
  const SharedLayout shared_;
  const StepArguments arguments_;
  const Inputs inputs_;
  Team team_;
  const KernelContext context_;
  const Address records_, workspace_;
  const Queries queries_;
  PagePipeline pipeline_;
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

kvx_abi_layer_class describeLayer(const LayerSpec& layer) {
  const PageLayout layout(layer);
  return {.struct_size = sizeof(kvx_abi_layer_class),
          .q_heads = static_cast<std::uint32_t>(layer.qHeads),
          .kv_heads = static_cast<std::uint32_t>(layer.kvHeads),
          .tensors = {describeTensor(layout.keys), describeTensor(layout.values)},
          .page_layout_version = kPageLayoutVersion,
          .page_tokens = static_cast<std::uint32_t>(layout.tokens),
          .page_bytes = static_cast<std::uint32_t>(layout.bytes),
          .window = static_cast<std::uint32_t>(layer.window),
          .has_sinks = layer.sinks ? 1U : 0U,
          .scale = layer.scale,
          .softcap = layer.softcap};
}

// As measured on Hopper. Tensor cores need the time of reading 3 bits of each value at the least,
// and beyond that about half a bit for each query.
int pageWork(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  const PageLayout layout(layer);
  if (!target.hasMma()) return layout.bytes;
  const double bits = std::max(3.0, 0.54 * schedule.queries - 0.1);
  return static_cast<int>(bits / 8 * layout.tokens *
                          (layout.keys.paddedDim + layout.values.paddedDim));
}

int partialBytes(const LayerSpec& layer, const Schedule& schedule) {
  return partialBytes(PageLayout(layer), schedule.queries);
}

}  // namespace kvx

// The step kernel, and the append kernel, which is a step without attention.
#include "codegen/kernels/commit.h"
#include "codegen/kernels/edges.h"
#include "codegen/kernels/flush.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/merge.h"
#include "codegen/kernels/tensor_cores/tiles.h"

namespace kvx {
namespace ir {
namespace {

class StepKernel {
 public:
  StepKernel(const LayerSpec& layer, const Target& target, const Schedule& schedule)
      : target_(target),
        schedule_(schedule),
        layout_(layer),
        shared_(layout_, target, schedule),
        team_(target, schedule.warps),
        context_{layer, layout_, arguments_, team_},
        records_(Address::shared(shared_.records)),
        workspace_(Address::shared(team_.warp * shared_.workspaceBytes + shared_.workspaces)),
        queries_(layout_, shared_, schedule.queries),
        pipeline_(context_, target, schedule.stages, workspace_,
                  Address::shared(team_.warp * (8 * schedule.stages) + shared_.signals)) {}

  Launch build() {
    if (target_.tensorCores && attends()) {
      for (const Side side : {kKeys, kValues}) {
        stageLevelTable(context_, side, Address::shared(shared_.levelTables[side]));
      }
    }
    Var<I64> next = Address(arguments_.items).at(blockId(), sizeof(kvx_abi_item)).device();
    loopWhile([&] { return isNonZero(next); }, [&] { next = runItem(next); });
    return {team_.threads, shared_.bytes, schedule_.blocks};
  }

 private:
  [[nodiscard]] bool attends() const { return schedule_.queries > 0; }

  // Gives the address of the block's next item.
  I64 runItem(Address at) {
    const Item item(at);
    const I32 itemWord = loadWord(at + team_.lane * 4);
    Var<I64> next = item.next;
    when(item.work != 0, [&] {
      // All that needs only the item is asked for at once: each round trip is a microsecond.
      const Stream stream = context_.streamOf(item);
      const I32 headerWord = loadWord(stream.record() + team_.lane * 4);
      pipeline_.lookUp(stream, item.pageBegin + team_.warp, team_.warps);
      if (attends()) queries_.stage(context_, queries_.load(context_, item));
      when(team_.warp == 0, [&] {
        static_assert(sizeof(kvx_abi_item) == 4L * kLanes && sizeof(kvx_abi_stream) == 4L * kLanes);
        store(records_ + team_.lane * 4, itemWord);
        store(records_ + team_.lane * 4 + sizeof(kvx_abi_item), headerWord);
      });
      syncBlock();
      when(isAsPlanned(), [&] { takeStep(); });
      next = Item(records_).next;
      syncBlock();
    });
    return next;
  }

  // Each stage reads the records again, so that they hold no registers in between.
  [[nodiscard]] Step step() const { return {context_, records_}; }

  Bool isAsPlanned() {
    const Step now = step();
    const Bool planned = now.newLength() <= now.item.plannedLength;
    const Bool fits = now.item.firstRow + now.item.tokens <= arguments_.rows;
    when(!(planned & fits) & (team_.thread == 0), [&] {
      store(arguments_.faults,
            select(planned, I32(KVX_ABI_FAULT_TOO_FEW_ROWS), I32(KVX_ABI_FAULT_UNPLANNED_STEP)));
    });
    return planned & fits;
  }

  void takeStep() {
    const Bool flushes = Item(records_).flushes();
    when(flushes, [&] { flush(step(), workspace_, attends() ? FlushSize::Few : FlushSize::Many); });
    const Bool attending = attends() ? Item(records_).attends() : Bool(false);
    when(attending, [&] { startPages(); });
    when(flushes, [&] { storeRowsEarly(step()); });
    when(attending, [&] { attend(); });
    syncBlock();
    Var<Bool> finishes = true;
    when(attending, [&] { finishes = mergePartials(step(), queries_.count, shared_); });
    when(finishes, [&] { finishStep(step(), Address::shared(shared_.flags + 4)); });
  }

  [[nodiscard]] PageRange pagesOf(const Step& now) const {
    const Slots full = fullPages(now, queries_.count);
    return {max(now.item.pageBegin, full.begin) + team_.warp,
            select(now.item.isLastPiece(), full.end, min(now.item.pageEnd, full.end)), team_.warps};
  }

  void startPages() {
    const Step now = step();
    const PageRange range = pagesOf(now);
    // Only the device knows where a window starts.
    when(context_.layer.window > 0 ? range.first != now.item.pageBegin + team_.warp : Bool(false),
         [&] { pipeline_.lookUp(now.stream, range.first, range.stride); });
    pipeline_.start(range);
  }

  void attend() {
    const Step now = step();
    const auto attention =
        (target_.tensorCores ? attendOnTensorCores : attendPortably)(now, queries_, shared_);
    attendEdges(now, queries_.count, *attention);
    const Step later = step();
    attention->attendPages(pipeline_, later.stream, pagesOf(later));
    team_.syncLanes();
    const Rows partial{workspace_, queryStride(layout_.values)};
    attention->writePartial(partial);
    if (layout_.values.spec->rotation) team_.syncLanes();
    rotateInPlace(layout_.values, team_, partial, queries_.count);
  }

  const Target& target_;
  const Schedule& schedule_;
  const PageLayout layout_;
  const SharedPlan shared_;
  const StepArguments arguments_;
  const Team team_;
  const StepContext context_;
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
                               const Target& target) {
  return ir::build(context, "kvx_append", layer, target, appendSchedule(layer, target));
}

kvx_abi_layer_class describeLayer(const LayerSpec& layer) {
  const PageLayout layout(layer);
  return {.shape = nullptr,
          .tensors = {ir::describeTensor(layout.keys), ir::describeTensor(layout.values)},
          .page_tokens = static_cast<std::uint32_t>(layout.tokens),
          .page_bytes = static_cast<std::uint32_t>(layout.bytes),
          .window = static_cast<std::uint32_t>(layer.window),
          .has_sinks = layer.sinks ? 1U : 0U,
          .scale = layer.scale,
          .softcap = layer.softcap};
}

int partialBytes(const LayerSpec& layer, const Schedule& schedule) {
  return partialBytes(PageLayout(layer), schedule.queries);
}

}  // namespace kvx

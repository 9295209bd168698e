// The evict kernel: a thread block takes one head stream through the phases that the launch asks
// for.
#include "codegen/kernels/eviction/phases.h"
#include "codegen/kernels/item_loop.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/store/flush.h"

namespace kvx {
namespace ir {
namespace {

class EvictKernel {
 public:
  EvictKernel(const LayerSpec& layer, const Target& target)
      : layer_(layer),
        layout_(layer),
        workspaceBytes_(roundUp(flushScratchBytes(layout_), 16)),
        team_(target, warpsThatFit(target)),
        crowd_(team_, Address::shared(kRecordsBytes)),
        records_(Address::shared(0)),
        header_(records_ + kHeaderByte) {}

  Launch build() {
    const Inputs first(arguments_);
    const KernelContext ofFirst{layer_, layout_, first, team_};
    forEachItem(ofFirst, records_, [&](const Item& item, Address at) {
      stageRecords(ofFirst, at, recordsToStage(ofFirst, item), records_);
      loop(0, arguments_.layers, 1, [&](I32 further) {
        Inputs inputs = first;
        inputs.layer = first.layer + further;
        const KernelContext context{layer_, layout_, inputs, team_};
        when(further > 0, [&] {
          copyHeader(header_, recordOf(context, Item(records_)));
          syncBlock();
        });
        runPhases(context);
        syncBlock();
      });
    });
    return {team_.threads, kFirstWorkspace + team_.warps * workspaceBytes_,
            team_.target.warpIsSubgroup() ? 2 : 16};
  }

 private:
  static constexpr int kFirstWorkspace = kRecordsBytes + Crowd::kSharedBytes;

  [[nodiscard]] int warpsThatFit(const Target& target) const {
    if (!target.warpIsSubgroup()) return 1;
    const int room =
        target.sharedPerUnit > 0 ? target.sharedPerUnit / 2 - 1024 : target.sharedPerBlock;
    const auto bytes = [&](int warps) { return kFirstWorkspace + warps * workspaceBytes_; };
    int warps = bytes(8) <= room ? 8 : 4;
    while (warps > 1 && bytes(warps) > target.sharedPerBlock) warps /= 2;
    return warps;
  }

  void runPhases(const KernelContext& context) const {
    const auto has = [&](int phase) { return (arguments_.phases & phase) != 0; };
    // Each phase reads the records as the one before left them.
    const auto run = [&](Bool wanted, llvm::function_ref<void(const Step&)> phase) {
      when(wanted, [&] {
        const Step step(context, records_);
        syncBlock();
        phase(step);
        syncBlock();
      });
    };
    Var<Bool> planned = true;
    when(has(KVX_ABI_RECORD), [&] { planned = isAsPlanned(Step(context, records_)); });
    const bool alone = layer_.eviction->scope == Eviction::Scope::EachHead;
    const Bool chooses = alone ? Bool(true) : Item(records_).kvHead == 0;
    const BlockScratch scratch{Address::shared(kFirstWorkspace), workspaceBytes_};
    const Hints hints{arguments_.hints, arguments_.hintStrides};

    run(planned & has(KVX_ABI_RECORD),
        [&](const Step& s) { recordStep(s, crowd_, header_, hints); });
    run(planned & has(KVX_ABI_SELECT) & chooses,
        [&](const Step& s) { selectTokens(s, crowd_, header_, has(KVX_ABI_AT_ONCE)); });
    run(planned & has(KVX_ABI_TIDY), [&](const Step& s) { tidyHead(s, crowd_, header_, scratch); });
    run(has(KVX_ABI_DROP), [&](const Step& s) { dropTokens(s, crowd_, header_, arguments_.drop); });
    if (layer_.eviction->signals.contains(Signal::Hint)) {
      run(has(KVX_ABI_SET_HINTS), [&](const Step& s) { setHints(s, hints); });
    }
    if (layer_.exactFirst > 0) run(has(KVX_ABI_SET_FIRST_KEYS), setFirstKeys);
    // When head streams choose together, selection changes their headers in device memory, and this
    // copy must not overwrite them.
    when(alone ? Bool(true) : !has(KVX_ABI_SELECT),
         [&] { copyHeader(recordOf(context, Item(records_)), header_); });
  }

  void copyHeader(Address to, Address from) const {
    const I32 byte = team_.thread * 4;
    when(byte < kStagedHeaderBytes, [&] { store(to + byte, loadWord(from + byte)); });
  }

  const LayerSpec& layer_;
  const PageLayout layout_;
  const int workspaceBytes_;
  const PolicyArguments arguments_;
  const Team team_;
  const Crowd crowd_;
  const Address records_, header_;
};

}  // namespace
}  // namespace ir

KernelModule buildEvictKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                              const Target& target) {
  ir::Kernel kernel(context);
  const ir::Launch launch = ir::EvictKernel(layer, target).build();
  return kernel.finish("kvx_evict", launch);
}

}  // namespace kvx

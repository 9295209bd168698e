// Deals an item's edges and pages to the warps of a thread block.
#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/decoded/register_attention.h"
#include "codegen/kernels/attention/edges.h"

namespace kvx::ir {
namespace {

class WarpAttention : public BlockAttention {
 public:
  WarpAttention(const KernelContext& context, const Schedule& schedule, const SharedLayout& shared,
                Access access)
      : context_(context),
        team_(context.team),
        schedule_(schedule),
        shared_(shared),
        workspace_(Address::shared(team_.warp * shared.workspaceBytes + shared.workspaces)),
        queries_(context.layout, shared, schedule.queries),
        pipeline_(context, schedule.stages,
                  copiesBySides(context.layer, team_.target, schedule)
                      ? PagePipeline::Mode::BySides
                      : PagePipeline::Mode::ForWarp,
                  access, workspace_,
                  Address::shared(team_.warp * (8 * shared.mbarriersOfWarp) + shared.mbarriers)) {}

  void anticipate(const Item& item, const PageSource& pages) override {
    pipeline_.lookUp(pages, item.pageBegin + team_.warp, team_.warps);
    if (schedule_.method == Method::Registers) {
      stageQueryFragments(context_, item, schedule_, shared_, workspace_);
    } else {
      queries_.stage(context_, item);
    }
  }

  void start(const Pass& pass) override {
    const PageRange range = pagesOf(pass);
    // Only the device knows where a sliding window starts, and what a policy has left.
    const bool mayMove =
        context_.layer.window > 0 || context_.layer.eviction || context_.layer.exactFirst > 0;
    when(mayMove ? range.first != pass.item.pageBegin + team_.warp : Bool(false),
         [&] { pipeline_.lookUp(pass.source, range.first, range.stride); });
    // Several thread blocks on a unit serve large batches, in which every item has edges, and the
    // memory would idle while they are attended to. Wider tiles are bound by arithmetic instead.
    pipeline_.start(range, schedule_.blocks > 1 && schedule_.queries <= 4);
  }

  void attend(NewPass newPass) override {
    const Pass& now = newPass();
    const std::unique_ptr<Attention> attention = attentionFor(now);
    attendEdges(now, schedule_.queries, *attention);
    const Pass& later = newPass();
    attention->attendPages(pipeline_, later, pagesOf(later));
    team_.syncLanes();
    attention->writePartial({workspace_, queryStride(context_.layout.values)});
  }

 private:
  [[nodiscard]] PageRange pagesOf(const Pass& pass) const {
    const Slots pages = pagesOfPiece(pass, fullPages(pass, schedule_.queries));
    return {pages.begin + team_.warp, pages.end, team_.warps};
  }

  [[nodiscard]] std::unique_ptr<Attention> attentionFor(const Pass& pass) const {
    if (schedule_.method == Method::Registers) return attendInRegisters(pass, schedule_, shared_);
    return team_.target.hasMma() ? attendOnTensorCores(pass, queries_, shared_)
                                 : attendPortably(pass, queries_, shared_);
  }

  const KernelContext& context_;
  const Team& team_;
  const Schedule& schedule_;
  const SharedLayout& shared_;
  const Address workspace_;
  const Queries queries_;
  PagePipeline pipeline_;
};

}  // namespace

std::unique_ptr<BlockAttention> attendByWarps(const KernelContext& context,
                                              const Schedule& schedule, const SharedLayout& shared,
                                              Access access) {
  return std::make_unique<WarpAttention>(context, schedule, shared, access);
}

}  // namespace kvx::ir

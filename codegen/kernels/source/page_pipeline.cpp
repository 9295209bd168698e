#include "codegen/kernels/source/page_pipeline.h"

namespace kvx::ir {

PagePipeline::PagePipeline(const KernelContext& context, int stages, Access access, Address buffers,
                           Address mbarriers)
    : team_(context.team),
      pageBytes_(context.layout.bytes),
      stages_(team_.target.pageCopy == PageCopy::None ? 0 : stages),
      bulk_(team_.target.pageCopy == PageCopy::Bulk),
      touches_(stages > stages_),
      access_(access),
      buffers_(buffers),
      mbarriers_(mbarriers) {
  if (stages_ == 0) return;
  when(team_.lane < stages_,
       [&] { mbarrierInit(mbarriers_ + team_.lane * 8, bulk_ ? 1 : kLanes); });
}

void PagePipeline::lookUp(const PageSource& source, I32 first, int stride) {
  if (stages_ > 0) pages_ = source.page(first + team_.lane * stride);
}

void PagePipeline::start(const PageRange& range) {
  if (stages_ == 0) return;
  // The buffers were last written by ordinary stores, which a bulk copy must not overtake.
  if (bulk_) copyFence();
  team_.syncLanes();
  for (int i = 0; i < stages_; ++i) {
    when(range.first + i * range.stride < range.end,
         [&] { fetch((stage_ + i) % stages_, i, /*refills=*/false); });
  }
}

void PagePipeline::forEach(const PageSource& source, const PageRange& range,
                           llvm::function_ref<void(Address, I32)> body) {
  if (stages_ == 0) return readInPlace(source, range, body);
  Var<I32> done = 0;
  loop(range.first, range.end, range.stride, [&](I32 index) {
    const I32 ahead = index + stages_ * range.stride;
    const I32 lane = (done + stages_) % kLanes;
    when(lane == 0, [&] { lookUp(source, ahead, range.stride); });
    mbarrierWait(mbarriers_ + stage_ * 8, parity_);
    body(buffers_ + stage_ * pageBytes_, done);
    team_.syncLanes();
    when(ahead < range.end, [&] { fetch(stage_, lane, /*refills=*/true); });
    const Bool wraps = stage_ == stages_ - 1;
    parity_ = select(wraps, parity_ ^ 1, parity_);
    if (stages_ > 1) stage_ = select(wraps, I32(0), stage_ + 1);
    done = done + 1;
  });
}

void PagePipeline::readInPlace(const PageSource& source, const PageRange& range,
                               llvm::function_ref<void(Address, I32)> body) {
  constexpr int kLineBytes = 64;  // that one miss brings
  Var<I32> done = 0;
  Var<I32> mixed = 0;
  Var<I64> page = source.page(range.first);
  Var<I64> next = source.page(range.first + range.stride);
  loop(range.first, range.end, range.stride, [&](I32 index) {
    const I64 later = source.page(index + 2 * range.stride);
    const Address ahead = select(index + range.stride < range.end, next, page);
    Words touched;
    // Touch only half a page ahead, since whole pages push one another out of the device's cache.
    const int half = pageBytes_ / 2;
    for (const Address from : {Address(page) + half, ahead}) {
      for (int first = 0; first < half && touches_; first += kLineBytes * kLanes) {
        const I32 byte = min(team_.lane * kLineBytes + first, half - 4);
        touched.push_back(loadWords(from + byte, 1, Access::Streaming)[0]);
      }
    }
    nextPage_ = ahead.device();
    body(page, done);
    for (const I32 word : touched) mixed = mixed ^ word;
    page = next;
    next = later;
    done = done + 1;
  });
  // Vulkan has no prefetch, so the loads need a use. Nothing reads the mbarrier.
  if (touches_) when(mixed == 1, [&] { store(mbarriers_, mixed); });
}

void PagePipeline::fetch(I32 stage, I32 lane, bool refills) const {
  const Address page = join(shuffle(lowWord(pages_), lane), shuffle(highWord(pages_), lane));
  const Address to = buffers_ + stage * pageBytes_;
  const Address mbarrier = mbarriers_ + stage * 8;
  if (bulk_) {
    when(team_.lane == 0, [&] {
      // The warp's barrier puts every lane's reads of the last page before this one fence.
      if (refills) copyFence();
      copyBulk(to, page, pageBytes_, mbarrier, access_);
    });
    return;
  }
  constexpr int kRound = 16 * kLanes;
  const I32 mine = team_.lane * 16;
  const auto copy = [&](I32 offset) { copyAsync(to + mine + offset, page + mine + offset); };
  const int whole = pageBytes_ / kRound * kRound;
  loop(0, whole, kRound, copy, 4);
  if (whole < pageBytes_) when(mine < pageBytes_ - whole, [&] { copy(whole); });
  copyArrive(mbarrier);
}

}  // namespace kvx::ir

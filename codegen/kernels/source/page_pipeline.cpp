#include "codegen/kernels/source/page_pipeline.h"

namespace kvx::ir {

void copyByLanes(const Team& team, Address to, Address from, int bytes) {
  constexpr int kRound = 16 * kLanes;
  const I32 mine = team.lane * 16;
  const auto copy = [&](I32 offset) { copyAsync(to + mine + offset, from + mine + offset); };
  const int whole = bytes / kRound * kRound;
  loop(0, whole, kRound, copy, 4);
  if (whole < bytes) when(mine < bytes - whole, [&] { copy(whole); });
}

PagePipeline::PagePipeline(const KernelContext& context, int stages, Mode mode, Access access,
                           Address buffers, Address mbarriers)
    : team_(context.team),
      pageTokens_(context.layout.tokens),
      pageBytes_(context.layout.bytes),
      keyBytes_(context.layout.keys.bytes),
      stages_(team_.target.pageCopy == PageCopy::None ? 0 : stages),
      bySides_(mode == Mode::BySides),
      forBlock_(mode == Mode::ForBlock),
      bulk_(team_.target.pageCopy == PageCopy::Bulk),
      touches_(stages > stages_),
      access_(access),
      buffers_(buffers),
      mbarriers_(mbarriers) {
  if (stages_ == 0) return;
  when(copies() & (team_.lane < (bySides_ ? 2 : stages_)),
       [&] { mbarrierInit(mbarriers_ + team_.lane * 8, bulk_ ? 1 : kLanes); });
}

void PagePipeline::lookUp(const PageSource& source, I32 first, int stride) {
  if (stages_ > 0) pages_ = source.page(first + team_.lane * stride);
}

void PagePipeline::start(const PageRange& range, bool fillsStages) {
  if (stages_ == 0) return;
  // The buffers were last written by ordinary stores, which a bulk copy must not overtake.
  if (bulk_) copyFence();
  forBlock_ ? syncShared() : team_.syncLanes();
  when(range.first < range.end, [&] { fetch(stage_, 0, /*refills=*/false); });
  areFilled_ = fillsStages;
  if (areFilled_) fillLaterStages(range);
}

void PagePipeline::fillLaterStages(const PageRange& range) const {
  for (int i = 1; i < stages_; ++i) {
    when(range.first + i * range.stride < range.end,
         [&] { fetch((stage_ + i) % stages_, i, /*refills=*/false); });
  }
}

void PagePipeline::forEach(const PageSource& source, const PageRange& range,
                           llvm::function_ref<void(Address, I32)> body) {
  if (stages_ == 0) return readInPlace(source, range, body);
  if (stages_ > 1 && !areFilled_) {
    when(range.first < range.end, [&] { mbarrierWait(mbarriers_ + stage_ * 8, parity_); });
    fillLaterStages(range);
  }
  if (bySides_) when(range.first < range.end, [&] { fetch(kValues, 0, /*refills=*/false); });
  Var<I32> done = 0;
  loop(range.first, range.end, range.stride, [&](I32 index) {
    const I32 ahead = index + stages_ * range.stride;
    refills_ = ahead < range.end;
    refillLane_ = (done + stages_) % kLanes;
    when(refillLane_ == 0, [&] { lookUp(source, ahead, range.stride); });
    mbarrierWait(mbarriers_ + stage_ * 8, parity_);
    body(buffers_ + stage_ * pageBytes_, done);
    team_.syncLanes();
    when(refills_,
         [&] { fetch(bySides_ ? I32(kValues) : I32(stage_), refillLane_, /*refills=*/true); });
    const Bool wraps = stage_ == stages_ - 1;
    parity_ = select(wraps, parity_ ^ 1, parity_);
    if (stages_ > 1) stage_ = select(wraps, I32(0), stage_ + 1);
    done = done + 1;
  });
}

void PagePipeline::turnToValues() const {
  team_.syncLanes();
  when(refills_, [&] { fetch(kKeys, refillLane_, /*refills=*/true); });
  mbarrierWait(mbarriers_ + 8, parity_);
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
    // A thread block has only one page in use, and can touch all of the next.
    const int half = pageBytes_ / 2;
    const Team touching = forBlock_ ? team_.asOneWarp() : team_;
    for (const Address from : {(forBlock_ ? ahead : Address(page)) + half, ahead}) {
      for (int first = 0; first < half && touches_; first += kLineBytes * touching.lanes) {
        const I32 byte = min(touching.lane * kLineBytes + first, half - 4);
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
  const bool takesValues = bySides_ && constantOf(stage) == kValues;
  const int first = takesValues ? keyBytes_ : 0;
  const int bytes = bySides_ && !takesValues ? keyBytes_ : pageBytes_ - first;
  const Address page = Address(shuffle(pages_, lane)) + first;
  const Address to = buffers_ + (bySides_ ? first : stage * pageBytes_);
  const Address mbarrier = mbarriers_ + stage * 8;
  if (bulk_) {
    when(copies() & (team_.lane == 0), [&] {
      // The warp's barrier puts every lane's reads of the last page before this one fence.
      if (refills) copyFence();
      copyBulk(to, page, bytes, mbarrier, access_);
    });
    return;
  }
  when(copies(), [&] {
    copyByLanes(team_, to, page, bytes);
    copyArrive(mbarrier);
  });
}

}  // namespace kvx::ir

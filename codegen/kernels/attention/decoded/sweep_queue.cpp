#include "codegen/kernels/attention/decoded/sweep_queue.h"

namespace kvx::ir {

void RingCursor::advance() {
  const Bool wraps = index == size - 1;
  parity = select(wraps, parity ^ 1, parity);
  index = select(wraps, I32(0), index + 1);
}

SweptSegment::SweptSegment(const Pass& pass, const SharedSweeps& sweeps, std::array<bool, 2> coded,
                           const Slots& slots)
    : pass(pass), coded(coded), tokens(sweeps.tokens), slots(slots) {
  const int alignment = std::min(tokens, pass.layout.tokens);
  origin = slots.begin / alignment * alignment;
  count = select(slots.begin < slots.end, divideUp(slots.end - origin, tokens), I32(0));
}

SweepQueue::SweepQueue(const KernelContext& context, const Schedule& schedule,
                       const SharedLayout& shared)
    : schedule(schedule),
      sweeps(context.layer, context.team.target, schedule),
      context_(context),
      workspaces_(shared.workspaces),
      mbarriers_(Address::shared(shared.mbarriers)),
      next_(sweeps.sets) {
  const I32 thread = context.team.thread;
  when(thread < sweeps.sets, [&] {
    mbarrierInit(filled(thread), kProducerWarps * kLanes);
    mbarrierInit(freed(thread), sweeps.consumers * kLanes);
  });
}

// Every lane arrives, since compute-sanitizer does not let one lane's arrival stand for its warp.
void SweepQueue::arrive(Address mbarrier) const {
  context_.team.syncLanes();
  mbarrierArrive(mbarrier);
}

// The phase before an mbarrier's first counts as complete.
void SweepQueue::awaitFree() const { mbarrierWait(freed(next_.index), next_.parity ^ 1); }

void SweepQueue::publish() {
  // It serves wgmma, and also the copy that will replace the pages that were just read.
  if (context_.team.target.pageCopy == PageCopy::Bulk) copyFence();
  arrive(filled(next_.index));
  next_.advance();
}

void SweepQueue::awaitFilled() const { mbarrierWait(filled(next_.index), next_.parity); }

void SweepQueue::release() {
  arrive(freed(next_.index));
  next_.advance();
}

void SweepQueue::finishProducing() {
  awaitFree();
  publish();
  awaitAllReleased();
}

void SweepQueue::finishConsuming() {
  awaitFilled();
  release();
  awaitAllReleased();
}

void SweepQueue::awaitAllReleased() const {
  const Bool wrapped = next_.index == 0;
  const I32 last = select(wrapped, I32(sweeps.sets), next_.index) - 1;
  mbarrierWait(freed(last), select(wrapped, next_.parity ^ 1, next_.parity));
}

OperandBuffer SweepQueue::buffer(Side side) const {
  return {context_.team, schedule.method, at(next_.index * sweeps.setBytes + sweeps.operands[side]),
          side == kKeys ? sweeps.keyColumns : context_.layout.values.paddedDim};
}

Address SweepQueue::gains() const { return at(next_.index * 8 + sweeps.gains); }

Address SweepQueue::keyScales() const {
  return at(next_.index * (2 * sweeps.tokens) + sweeps.keyScales);
}

}  // namespace kvx::ir

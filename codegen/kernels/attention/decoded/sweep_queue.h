// The sets of buffers through which producers hand decoded sweeps to consumers, in order.
#pragma once

#include "codegen/kernels/attention/decoded/operand_buffer.h"
#include "codegen/kernels/attention/decoded/shared_sweeps.h"

namespace kvx::ir {

// A place in a ring of buffers, and the parity of the phase that their mbarriers are in there.
struct RingCursor {
  explicit RingCursor(int size) : size(size) {}
  void advance();

  int size;
  Var<I32> index = 0;
  Var<I32> parity = 0;
};

// Slots whose keys are all coded or all exact, as are their values, cut into sweeps.
struct SweptSegment {
  SweptSegment(const Pass& pass, const SharedSweeps& sweeps, std::array<bool, 2> coded,
               const Slots& slots);
  [[nodiscard]] I32 firstSlot(I32 sweep) const { return origin + sweep * tokens; }

  const Pass& pass;
  std::array<bool, 2> coded;
  int tokens;
  Slots slots;
  I32 origin, count;
};

// Every thread of a warp makes each call.
class SweepQueue {
 public:
  SweepQueue(const KernelContext& context, const Schedule& schedule, const SharedLayout& shared);

  // A producer waits until the next set is free, fills its share and passes it on.
  void awaitFree() const;
  void publish();
  // A consumer waits until the next set is filled, uses it and frees it.
  void awaitFilled() const;
  void release();
  // Both end an item by passing one empty set, which is a barrier for the whole thread block.
  void finishProducing();
  void finishConsuming();

  // These are of the next set.
  [[nodiscard]] OperandBuffer buffer(Side side) const;
  [[nodiscard]] Address gains() const;
  [[nodiscard]] Address keyScales() const;

  [[nodiscard]] Address at(I32 byte) const { return Address::shared(byte + workspaces_); }
  // The first of the mbarriers that the queue leaves to the producers.
  [[nodiscard]] Address otherMbarriers() const { return mbarriers_ + 16 * kMostSets; }

  const Schedule& schedule;
  const SharedSweeps sweeps;

 private:
  void arrive(Address mbarrier) const;
  void awaitAllReleased() const;
  [[nodiscard]] Address filled(I32 set) const { return mbarriers_ + set * 8; }
  [[nodiscard]] Address freed(I32 set) const { return filled(set) + 8 * kMostSets; }

  const KernelContext& context_;
  int workspaces_;
  Address mbarriers_;
  RingCursor next_;
};

}  // namespace kvx::ir

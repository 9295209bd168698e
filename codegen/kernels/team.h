// The threads of a thread block, in warps of 32 lanes.
#pragma once

#include "codegen/ir/kernel.h"
#include "codegen/ir/machine.h"
#include "codegen/targets/target.h"

namespace kvx::ir {

// Where a warp is not a subgroup, it can synchronize only with its whole thread block. Such a block
// is one warp, or else all of its warps must take the same course.
struct Team {
  Team(const Target& target, int warps)
      : target(target),
        warps(warps),
        threads(warps * kLanes),
        thread(threadId()),
        warp(warps == 1 ? I32(0) : uniform(thread / kLanes)),
        lane(thread % kLanes) {}

  // Tells the driver's compiler that a warp's lanes all have this value. It can then keep the
  // value, and what is computed from it, in the warp's uniform registers.
  [[nodiscard]] I32 uniform(I32 value) const {
    return target.shufflesInWarp() ? shuffle(value, 0) : value;
  }

  // Makes `lane` look like a new value. What is computed from it after this call is then not
  // hoisted out of the enclosing loop, where it would hold registers throughout.
  void renewLane() {
    if (!target.shufflesInWarp()) return;
    lane = shuffle(lane, lane) % kLanes;
    thread = warp * kLanes + lane;
  }

  // For work that is written for one warp, and needs no shuffles: the whole thread block does it.
  [[nodiscard]] Team asOneWarp() const {
    Team whole = *this;
    whole.lanes = threads;
    whole.lane = thread;
    return whole;
  }

  [[nodiscard]] bool warpsSyncAlone() const { return lanes == kLanes && target.warpIsSubgroup(); }
  void syncLanes() const { warpsSyncAlone() ? syncWarp() : syncBlock(); }
  void syncSharedOfLanes() const { warpsSyncAlone() ? syncSharedInWarp() : syncShared(); }

  void eachLane(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(lane, count, lanes, body);
  }
  void eachThread(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(thread, count, threads, body);
  }

  const Target& target;
  int warps, threads;
  int lanes = kLanes;
  I32 thread, warp, lane;
};

}  // namespace kvx::ir

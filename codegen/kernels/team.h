// The threads of a thread block, in warps of 32 lanes.
#pragma once

#include "codegen/ir/kernel.h"
#include "codegen/ir/machine.h"
#include "codegen/targets/target.h"

namespace kvx::ir {

// Where a warp is not a subgroup, a thread block is one warp, so that a warp can synchronize
// whatever the subgroup size.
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

  void syncLanes() const { target.warpIsSubgroup() ? syncWarp() : syncBlock(); }

  void eachLane(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(lane, count, kLanes, body);
  }
  void eachThread(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(thread, count, threads, body);
  }

  const Target& target;
  int warps, threads;
  I32 thread, warp, lane;
};

}  // namespace kvx::ir

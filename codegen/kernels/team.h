// The threads of a block, in warps of 32 lanes.
#pragma once

#include "codegen/ir/kernel.h"
#include "codegen/ir/machine.h"
#include "codegen/targets/target.h"

namespace kvx::ir {

// On a target whose lanes do not run in step, a block is one warp, so that a warp can synchronize
// whatever the subgroup size.
struct Team {
  Team(const Target& target, int warps)
      : warps(warps),
        threads(warps * kLanes),
        inStep(target.tensorCores()),
        sparesShared(target.sparesShared()),
        thread(threadId()),
        warp(warps == 1 ? I32(0) : uniform(thread / kLanes)),
        lane(thread % kLanes) {}

  // For a value that a warp's lanes share. Known to be so, it and what follows from it can be kept
  // in the warp's uniform registers.
  [[nodiscard]] I32 uniform(I32 value) const { return inStep ? shuffle(value, 0) : value; }

  // What is computed from `lane` after this is not hoisted above it, where it would hold registers.
  void renewLane() {
    if (!inStep) return;
    lane = shuffle(lane, lane) % kLanes;
    thread = warp * kLanes + lane;
  }

  void syncLanes() const { inStep ? syncWarp() : syncBlock(); }
  void eachLane(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(lane, count, kLanes, body);
  }
  void eachThread(I32 count, llvm::function_ref<void(I32)> body) const {
    loop(thread, count, threads, body);
  }

  int warps, threads;
  bool inStep, sparesShared;
  I32 thread, warp, lane;
};

}  // namespace kvx::ir

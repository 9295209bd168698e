// A whole thread block at work on a head stream's slots, or on a batch's requests. Every thread
// must make each call, and gets its result.
#pragma once

#include "codegen/kernels/team.h"

namespace kvx::ir {

class Crowd {
 public:
  static constexpr int kSharedBytes = 4 * kLanes;
  Crowd(const Team& team, Address shared) : team(team), shared_(shared) {}

  [[nodiscard]] I32 sum(I32 mine) const;
  [[nodiscard]] F32 sum(F32 mine) const;
  [[nodiscard]] F32 largest(F32 mine) const;  // of numbers that are not negative
  [[nodiscard]] I32 least(I32 mine) const;
  [[nodiscard]] I32 count(I32 end, llvm::function_ref<Bool(I32)> holds) const;

  // Deals the indices below `end` out to the threads. A thread loads for `batch` indices before it
  // uses any, since no load can be moved ahead of a store.
  void sweep(I32 end, int batch, llvm::function_ref<Words(I32)> load,
             llvm::function_ref<void(I32, const Words&)> use) const;

  // Goes through [begin, end) in order, and returns how many indices it kept. Every thread calls
  // `place` in each round. The rank counts the kept indices before this one; for an index that is
  // not kept, it is the rank of the last one that was.
  I32 rank(I32 begin, I32 end, llvm::function_ref<Bool(I32)> keeps,
           llvm::function_ref<void(I32 index, Bool kept, I32 rank)> place) const;

  // Calls `place` with each index below `end` and the sum of the terms before it. Gives their
  // total.
  I32 scan(I32 end, llvm::function_ref<I32(I32)> term,
           llvm::function_ref<void(I32 index, I32 before)> place) const;

  const Team& team;

 private:
  using Combine = llvm::function_ref<I32(I32, I32)>;
  // A part is a warp that can shuffle, or else a thread.
  [[nodiscard]] int parts() const {
    return team.target.shufflesInWarp() ? team.warps : team.threads;
  }
  [[nodiscard]] I32 part() const { return team.target.shufflesInWarp() ? team.warp : team.thread; }
  void exchange(I32 ofPart, llvm::function_ref<void(I32 part, I32 value)> use) const;
  [[nodiscard]] I32 reduce(I32 mine, int neutral, Combine combine) const;
  // The sum of `total` and of the terms up to this thread's. Adds all the terms to `total`.
  I32 sumUpToMine(I32 mine, Var<I32>& total) const;

  Address shared_;
};

}  // namespace kvx::ir

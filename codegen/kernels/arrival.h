// Finds the last of several thread blocks to finish, with none of them waiting for another.
#pragma once

#include "codegen/kernels/team.h"

namespace kvx::ir {

// Synchronizes the thread block, and gives its first thread's `condition`. `condition` must be
// false in every other thread.
inline Bool fromFirstThread(const Team& team, Bool condition, Address flag) {
  if (team.target.hasBlockVote) return anyOfBlock(condition);
  when(team.thread == 0, [&] { store(flag, select(condition, I32(1), I32(0))); });
  syncBlock();
  return loadWord(flag) != 0;
}

// Counts this thread block at `counter`, and returns whether it is the last of `expected`. The last
// one sets the counter back to zero, and sees all that the others wrote. `flag` is a word of shared
// memory.
inline Bool arrivesLast(const Team& team, Address counter, I32 expected, Address flag) {
  Var<Bool> last = true;
  when(expected > 1, [&] {
    if (!team.target.hasMemoryModel) fence();
    syncBlock();
    Var<Bool> told = false;
    when(team.thread == 0, [&] {
      told = atomic(lane::Atomic::Arrive, counter, 1) + 1 == expected;
      when(told, [&] { store(counter, I32(0)); });
    });
    last = fromFirstThread(team, told, flag);
    if (!team.target.hasMemoryModel) fence();
  });
  return last;
}

}  // namespace kvx::ir

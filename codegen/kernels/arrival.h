// Finds the last of several thread blocks to finish, with none of them waiting for another.
#pragma once

#include "codegen/kernels/team.h"

namespace kvx::ir {

// Counts this thread block at `counter`, and returns whether it is the last of `expected`. The last
// one sets the counter back to zero, and sees all that the others wrote. `flag` is a word of shared
// memory.
inline Bool arrivesLast(const Team& team, Address counter, I32 expected, Address flag) {
  Var<Bool> last = true;
  when(expected > 1, [&] {
    if (!team.target.hasMemoryModel) fence();
    syncBlock();
    when(team.thread == 0, [&] {
      const I32 arrivals = atomic(lane::Atomic::Arrive, counter, 1) + 1;
      when(arrivals == expected, [&] { store(counter, I32(0)); });
      store(flag, arrivals);
    });
    syncBlock();
    if (!team.target.hasMemoryModel) fence();
    last = loadWord(flag) == expected;
  });
  return last;
}

}  // namespace kvx::ir

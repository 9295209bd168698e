// Decides which thread blocks merge the pieces of a query tile.
//
// A large merge is slow for one thread block, so the pieces' own thread blocks share it. A thread
// block volunteers only if it has no further item and every piece has started. It therefore never
// waits for one that is not resident. With no volunteer, the last piece to finish merges alone.
#pragma once

#include "codegen/kernels/work.h"

namespace kvx::ir {

// A thread block takes every `of`-th part of the merge, from part `index`. `of` is 0 for none.
struct MergeShare {
  I32 index, of;
  Bool isLast;  // this piece finished last
};

// The whole thread block makes each call. `isLarge` is the same for all of a tile's pieces.
class Meeting {
 public:
  static void noteStart(const Work& work, Bool isLarge);

  // Make this early, since it starts a load that `arrive` needs.
  Meeting(const Work& work, Bool isLarge);

  // Publishes what the thread block has written. A share is returned once all pieces have done
  // that. `flag` is a word of shared memory.
  [[nodiscard]] MergeShare arrive(Address flag) const;

 private:
  const Work& work_;
  Var<I32> counts_ = 0;
};

}  // namespace kvx::ir

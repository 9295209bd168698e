// What an eviction policy keeps of a head stream's tokens, and its scratch: arrays with a word per
// slot.
#pragma once

#include <map>

#include "codegen/kernels/records.h"

namespace kvx::ir {

// Which array holds what.
struct LedgerLayout {
  explicit LedgerLayout(const LayerSpec& layer);

  static constexpr int kPositions = 0;
  std::map<Signal, int> signals;
  int headSums = 0;    // for votes: each query head's summed attention
  int movedWords = 0;  // the arrays above, which move with their tokens
  int words = 0;

  // In scratch. The first five have an array for each query head.
  int observed = 0;  // the logits of a single token, else probabilities summed over the step
  int packed = 0;    // the logits of full pages in 16 bits, where the policy only sums them
  int observedLast = 0;
  int observedMost = 0;
  int normalizers = 0;  // the log-sum-exp of each of the step's queries, in log2 units
  int temporaries = 0;  // two arrays
  int scratchWords = 0;

  // `order` lists the slot of each live token, if the policy needs their ranks. It lies in scratch,
  // unless all the layers need theirs at once.
  bool ranks = false, keepsOrder = false;
  int order = 0;

  bool readsAttention = false, packsLogits = false;
};

// An evicted token's slot holds the complement of its position.
inline I32 evicted(I32 position) { return position ^ -1; }
inline I32 positionOf(I32 word) { return select(word < 0, evicted(word), word); }

class Ledger {
 public:
  // `arrays` are those of the class's first layer.
  Ledger(const LayerSpec& layer, I64 arrays, I64 scratch, I32 capacity, I32 layerIndex);

  [[nodiscard]] Address at(I32 array, I32 slot) const;
  [[nodiscard]] Address position(I32 slot) const { return at(LedgerLayout::kPositions, slot); }
  [[nodiscard]] Address signal(Signal signal, I32 slot) const {
    return at(layout.signals.at(signal), slot);
  }
  [[nodiscard]] Address scratch(I32 array, I32 slot) const;
  [[nodiscard]] Address temporary(int index, I32 slot) const {
    return scratch(layout.temporaries + index, slot);
  }
  [[nodiscard]] Address order(I32 rank) const {
    return layout.keepsOrder ? at(layout.order, rank) : scratch(layout.order, rank);
  }

  LedgerLayout layout;
  I32 capacity;

 private:
  Address arrays_, scratch_;
};

}  // namespace kvx::ir

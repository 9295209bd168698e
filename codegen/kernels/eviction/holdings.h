// The part of a head stream's header that tidying changes, and the moving of slots.
#pragma once

#include "codegen/kernels/crowd.h"
#include "codegen/kernels/store/flush.h"

namespace kvx::ir {

struct Holdings {
  explicit Holdings(const Header& header)
      : length(header.length),
        pending(header.pending),
        holes(header.holes),
        pages(header.heldPages),
        flushed{header.flushed[kKeys], header.flushed[kValues]} {}

  [[nodiscard]] I32 slots() const { return length + pending; }

  Var<I32> length, pending, holes, pages;
  Var<I32> removed = 0;  // slots that this tidying has taken out, with their pages
  std::array<Var<I32>, 2> flushed;
};

inline Bool isLive(const Step& step, I32 slot) {
  return loadWord(step.ledger->position(slot)) >= 0;
}

// Moves the ledger's entries for the kept slots of [begin, end) down to `begin`, and gives their
// number. `originOf` then tells where each came from.
inline I32 compact(const Step& step, const Crowd& crowd, const Slots& range,
                   llvm::function_ref<Bool(I32)> keeps) {
  const Ledger& ledger = *step.ledger;
  return crowd.rank(range.begin, range.end, keeps, [&](I32 slot, Bool kept, I32 rank) {
    when(kept, [&] { store(ledger.temporary(1, range.begin + rank), slot); });
    loop(0, ledger.layout.movedWords, 1, [&](I32 array) {
      const I32 word = loadWord(ledger.at(array, slot));
      syncBlock();
      when(kept, [&] { store(ledger.at(array, range.begin + rank), word); });
    });
  });
}
inline Address originOf(const Step& step, I32 slot) { return step.ledger->temporary(1, slot); }

// Takes out the full pages that hold nothing of use, and, if `merges`, merges sparse neighbours.
// The pages that become free go to the end of the page table.
void repack(const Step& step, const Crowd& crowd, Holdings& holdings, Bool merges,
            const BlockScratch& scratch);

}  // namespace kvx::ir

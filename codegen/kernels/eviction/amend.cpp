// Changes that a caller makes, between steps, to tokens that a head stream already holds.
#include "codegen/kernels/eviction/phases.h"

namespace kvx::ir {

void setHints(const Step& step, const Hints& hints) {
  const Ledger& ledger = *step.ledger;
  step.team.eachThread(step.header.length, [&](I32 slot) {
    const I32 position = positionOf(loadWord(ledger.position(slot)));
    store(ledger.signal(Signal::Hint, slot), hints.at(step, position));
  });
}

void setFirstKeys(const Step& step) {
  const int dim = step.layout.keys.dim;
  step.team.eachThread(min(step.arguments.rows, step.header.length) * dim, [&](I32 index) {
    const I32 slot = index / dim;
    const I32 byte = index % dim * 2;
    const I32 position = loadWord(step.ledger->position(slot));
    // A first token that the budget does not pin may have gone, and another have taken its slot.
    when(within(position, 0, step.arguments.rows), [&] {
      const Address from =
          rowOf(step.arguments.k, step.arguments.kStrides, position, step.item.kvHead, 2);
      storeHalf(step.rings.exactRow(kKeys, slot, step.header.flushed[kKeys]) + byte,
                loadHalf(from + byte));
    });
  });
}

}  // namespace kvx::ir

#include "codegen/kernels/eviction/ledger.h"

#include "codegen/kernels/kernels.h"

namespace kvx {
namespace ir {

LedgerLayout::LedgerLayout(const LayerSpec& layer) {
  const Eviction& eviction = *layer.eviction;
  const int heads = eviction.mostQueryHeads;
  const auto reads = [&](Signal signal) { return eviction.signals.contains(signal); };
  const auto take = [](int& used, int count) { return std::exchange(used, used + count); };

  take(words, 1);
  for (const Signal signal : eviction.signals) {
    if (isKept(signal)) signals[signal] = take(words, 1);
  }
  headSums = take(words, reads(Signal::Votes) ? heads : 0);
  movedWords = words;

  readsAttention = eviction.readsAttention();
  observed = take(scratchWords, readsAttention ? heads : 0);
  packsLogits = eviction.when == Eviction::When::Always && reads(Signal::Attention) &&
                !reads(Signal::LastAttention) && !reads(Signal::MaxAttention);
  packed = take(scratchWords, packsLogits ? heads : 0);
  observedLast = take(scratchWords, reads(Signal::LastAttention) ? heads : 0);
  observedMost = take(scratchWords, reads(Signal::MaxAttention) ? heads : 0);
  normalizers = take(scratchWords, readsAttention ? heads : 0);
  temporaries = take(scratchWords, 2);

  keepsOrder = eviction.scope == Eviction::Scope::OneSet;
  ranks = keepsOrder || reads(Signal::Recency) || eviction.pooling != Eviction::Pooling::None;
  order = take(keepsOrder ? words : scratchWords, ranks ? 1 : 0);
}

Ledger::Ledger(const LayerSpec& layer, I64 arrays, I64 scratch, I32 capacity, I32 layerIndex)
    : layout(layer),
      capacity(capacity),
      arrays_(Address(arrays).at(capacity, layerIndex * (4 * layout.words))),
      scratch_(scratch) {}

Address Ledger::at(I32 array, I32 slot) const {
  return arrays_.at(capacity, array * 4).at(slot, 4);
}

Address Ledger::scratch(I32 array, I32 slot) const {
  return scratch_.at(capacity, array * 4).at(slot, 4);
}

}  // namespace ir

LedgerShape describeLedger(const LayerSpec& layer) {
  const ir::LedgerLayout layout(layer);
  LedgerShape shape{{},
                    layout.words,
                    layout.scratchWords,
                    layout.readsAttention,
                    layout.words - layout.movedWords};
  for (const auto& [signal, array] : layout.signals) shape.signals.push_back(signal);
  return shape;
}

}  // namespace kvx

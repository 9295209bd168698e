#include "codegen/kernels/eviction/observation.h"

#include <cmath>
#include <limits>

#include "codegen/kernels/attention/queries.h"

namespace kvx::ir {
namespace {

constexpr float kStepsPerOctave = 1024;
constexpr int kFarthest = 0xffff;
constexpr float kRounder = 0x1p23F;  // adding it leaves a whole number in the low bits

}  // namespace

bool leavesLogits(const LayerSpec& layer) {
  return layer.eviction && layer.eviction->when == Eviction::When::Always &&
         LedgerLayout(layer).readsAttention;
}

Observation::Observation(const Step& step) {
  const Eviction& eviction = *step.layer.eviction;
  const I32 left = step.policy.promptEnd - step.header.position;
  const Bool later = eviction.when == Eviction::When::Always
                         ? (step.header.laterSteps + 1) % eviction.every == 0
                         : Bool(false);
  inPrompt = left > 0;
  firstToken = eviction.observedQueries > 0 ? max(left - eviction.observedQueries, 0) : I32(0);
  any = (inPrompt & (firstToken < step.item.tokens)) | (!inPrompt & later);
  byLogits = !inPrompt & later & (step.item.tokens == 1) & step.arguments.attended;
}

I32 PolicyHook::load(I32 slot) const {
  const Bool mayHide = step_.layer.window > 0 ? Bool(true) : step_.header.holes > 0;
  Var<I32> position = std::numeric_limits<int>::max();
  when(mayHide & (slot < step_.header.length),
       [&] { position = loadWord(step_.ledger->position(slot)); });
  return position;
}

Bool PolicyHook::sees(I32 indexInTile, I32 loaded) const {
  const I32 end = step_.header.position + QueryPlace(step_, step_.item, indexInTile).token + 1;
  return loaded >= step_.visibility().oldest(end);
}

void PolicyHook::recordLogits(llvm::function_ref<void(Recorder)> body) const {
  if (!leavesLogits(step_.layer)) return;
  const Ledger& ledger = *step_.ledger;
  when(Observation(step_).byLogits, [&] {
    body([&](I32 indexInTile, I32 slot, F32 logit) {
      const I32 head = step_.item.firstQuery + indexInTile;
      when(head < step_.layer.headRatio(),
           [&] { store(ledger.scratch(ledger.layout.observed + head, slot), logit); });
    });
  });
}

void PolicyHook::recordLogSumExp(I32 indexInTile, F32 logSumExp) const {
  recordNormalizer(step_, step_.item.firstQuery + indexInTile, logSumExp);
}

Address PackedLogits::words(I32 head, I32 first) const {
  return step_.ledger->scratch(step_.ledger->layout.packed + head, first / 2);
}

Address PackedLogits::maxima(I32 head, I32 first) const {
  const Ledger& ledger = *step_.ledger;
  return ledger.scratch(ledger.layout.packed + head, ledger.capacity / 2 + first / kTile);
}

void PackedLogits::record(I32 indexInTile, I32 first, I32 g,
                          llvm::ArrayRef<std::array<F32, 2>> logits, F32 maximum) const {
  const I32 head = step_.item.firstQuery + indexInTile;
  const auto distance = [&](F32 logit) {
    return bitsOf(min(fma(maximum - logit, kStepsPerOctave, kRounder), kRounder + kFarthest));
  };
  when(Observation(step_).byLogits & (head < step_.layer.headRatio()), [&] {
    const Address to = words(head, first) + g * 4;
    for (int tile = 0; tile < std::ssize(logits); ++tile) {
      store(to + tile * (2 * kTile),
            (distance(logits[tile][0]) & kFarthest) | (distance(logits[tile][1]) << 16));
    }
    when(g < static_cast<int>(logits.size()), [&] { store(maxima(head, first) + g * 4, maximum); });
  });
}

// A distance d, put in the mantissa of -64, makes -(64 + d) with no conversion. At the farthest
// distance, 2 to that power is flushed to zero.
void PackedLogits::addProbabilities(I32 head, I32 first, I32 g, std::vector<Var<F32>>& sums) const {
  constexpr float kOctaves = (kFarthest + 1) / kStepsPerOctave;
  constexpr int kSpareBits = 7;
  const Ledger& ledger = *step_.ledger;
  const Words packed = loadWords(words(head, first) + g * 4, 4);
  const F32 maximum =
      loadFloat(maxima(head, first)) - loadFloat(ledger.scratch(ledger.layout.normalizers, head));
  const F32 factor = exp2(maximum) * std::exp2(kOctaves);
  for (int i = 0; i < 8; ++i) {
    const I32 steps = i < 4 ? packed[i] << kSpareBits : packed[i - 4] >> (16 - kSpareBits);
    const F32 power = fromBits((steps & (kFarthest << kSpareBits)) | bitsOf(-kOctaves));
    sums[i] = fma(exp2(power), factor, sums[i]);
  }
}

void PackedLogits::discardRead(const Slots& slots) const {
  if (!step_.team.target.discardsLines) return;
  syncBlock();
  loop(0, step_.layer.headRatio(), 1, [&](I32 head) {
    const Address first = words(head, slots.begin);
    const I32 skipped = (0 - lowWord(first.device())) % kDiscardedBytes;
    const I32 lines = max((slots.end - slots.begin) * 2 - skipped, 0) / kDiscardedBytes;
    step_.team.eachThread(lines,
                          [&](I32 line) { discard((first + skipped).at(line, kDiscardedBytes)); });
  });
}

void recordNormalizer(const Step& step, I32 query, F32 logSumExp) {
  if (!step.ledger->layout.readsAttention) return;
  store(step.ledger->scratch(step.ledger->layout.normalizers, query), logSumExp);
}

}  // namespace kvx::ir

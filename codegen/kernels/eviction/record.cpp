// Brings the ledger up to date with a step.
#include <limits>

#include "codegen/kernels/attention/edges.h"
#include "codegen/kernels/eviction/cut.h"
#include "codegen/kernels/eviction/observation.h"
#include "codegen/kernels/eviction/phases.h"

namespace kvx::ir {
namespace {

class Recorder {
 public:
  Recorder(const Step& step, const Crowd& crowd, const Hints& hints)
      : step_(step),
        crowd_(crowd),
        hints_(hints),
        ledger_(*step.ledger),
        arrays_(ledger_.layout),
        observation_(step),
        packed_(step),
        seen_(step.header.position + step.item.tokens) {}

  void record(Address header) const {
    if (step_.layer.eviction->observedQueries > 0) {
      when(observation_.inPrompt & (step_.header.position == step_.policy.promptStart),
           [&] { forgetObservations(); });
    }
    enterTokens();
    syncBlock();
    if (arrays_.readsAttention || keeps(Signal::Queries)) observe();
    if (keeps(Signal::Votes)) when(seen_ == step_.policy.promptEnd, [&] { vote(); });
    when(step_.team.thread == 0, [&] {
      store(header + offsetof(kvx_abi_header, pending), step_.item.tokens);
      store(header + offsetof(kvx_abi_header, seen), seen_);
      store(header + offsetof(kvx_abi_header, later_steps),
            select(observation_.inPrompt, I32(0), step_.header.laterSteps + 1));
    });
  }

 private:
  [[nodiscard]] bool keeps(Signal signal) const { return arrays_.signals.contains(signal); }

  // A prompt is judged by its own observation window. The sums from earlier prompts would outweigh
  // it.
  void forgetObservations() const {
    step_.team.eachThread(step_.header.length, [&](I32 slot) {
      for (const Signal signal : {Signal::Attention, Signal::MaxAttention, Signal::Queries}) {
        if (keeps(signal)) store(ledger_.signal(signal, slot), F32(0.0F));
      }
      if (!keeps(Signal::Votes)) return;
      loop(0, step_.layer.headRatio(), 1,
           [&](I32 head) { store(ledger_.at(arrays_.headSums + head, slot), F32(0.0F)); });
    });
  }

  void enterTokens() const {
    step_.team.eachThread(step_.item.tokens, [&](I32 token) {
      const I32 slot = step_.header.length + token;
      loop(1, arrays_.movedWords, 1, [&](I32 array) { store(ledger_.at(array, slot), I32(0)); });
      store(ledger_.position(slot), step_.header.position + token);
      for (const auto [signal, side] :
           {std::pair{Signal::KeyNorm, kKeys}, {Signal::ValueNorm, kValues}}) {
        if (keeps(signal)) store(ledger_.signal(signal, slot), norm(side, slot));
      }
      if (!keeps(Signal::Hint)) return;
      Var<F32> hint = std::numeric_limits<float>::quiet_NaN();
      when(isNonZero(hints_.address),
           [&] { hint = hints_.at(step_, step_.item.firstRow + token); });
      store(ledger_.signal(Signal::Hint, slot), hint);
    });
  }

  [[nodiscard]] F32 norm(Side side, I32 slot) const {
    const TensorLayout& tensor = step_.layout[side];
    const Address row = step_.stepRow(side, slot);
    Var<F32> squares = 0.0F;
    const auto add = [&](I32 first) {
      for (const I32 pair : loadChannels(tensor, row, first, 8, tensor.dim % 8 == 0)) {
        for (const int element : {0, 1}) {
          const F32 number = unpack(step_.layer.dtype, pair, element);
          squares = fma(number, number, squares);
        }
      }
    };
    loop(0, tensor.dim, 8, add, 4);
    return sqrt(squares);
  }

  void observe() const {
    const Eviction& eviction = *step_.layer.eviction;
    const bool decays = eviction.when == Eviction::When::Always && eviction.decay != 1;
    const F32 decay = decays ? select(observation_.inPrompt, F32(1.0F), eviction.decay) : 1.0F;
    when(
        observation_.any,
        [&] {
          const Slots packed = packedSlots();
          if (packed_.areUsed()) addPacked(packed, decay);
          addObserved(packed, decay);
          if (packed_.areUsed()) packed_.discardRead(packed);
        },
        [&] {
          if (!decays || !keeps(Signal::Attention)) return;
          step_.team.eachThread(step_.header.length, [&](I32 slot) {
            const Address sum = ledger_.signal(Signal::Attention, slot);
            store(sum, loadFloat(sum) * decay);
          });
        });
  }

  [[nodiscard]] Slots packedSlots() const {
    if (!packed_.areUsed()) return {0, 0};
    const Slots pages = fullPages(Pass(step_, step_, AttentionHook()), 1);
    const I32 tokens = select(observation_.byLogits, I32(step_.layout.tokens), I32(0));
    return {pages.begin * tokens, pages.end * tokens};
  }

  void addPacked(const Slots& slots, F32 decay) const {
    const int ratio = step_.layer.headRatio();
    const auto tileOf = [&](I32 index) { return slots.begin + index / 2 * kTile; };
    const auto add = [&](I32 index) {
      const I32 g = index % 2 * 4;
      std::vector<Var<F32>> sums;
      sums.reserve(8);
      for (const int row : {0, 8}) {
        for (const F32 old :
             loadFloats(ledger_.signal(Signal::Attention, tileOf(index) + g + row), 4)) {
          sums.emplace_back(old * decay);
        }
      }
      const auto addHead = [&](I32 head) {
        packed_.addProbabilities(head, tileOf(index), g, sums);
      };
      loop(0, ratio, 1, addHead, std::min(ratio, 8));
      Words words(sums.size());
      std::ranges::transform(sums, words.begin(), [](F32 sum) { return bitsOf(sum); });
      return words;
    };
    const auto keep = [&](I32 index, const Words& sums) {
      for (const int half : {0, 1}) {
        const I32 slot = tileOf(index) + index % 2 * 4 + 8 * half;
        storeWords(ledger_.signal(Signal::Attention, slot),
                   {sums.begin() + 4L * half, sums.begin() + 4L * (half + 1)});
        countObservers(slot);
      }
    };
    crowd_.sweep((slots.end - slots.begin) / 8, std::clamp(8 / ratio, 1, 3), add, keep);
  }

  // Updates one signal of the four slots from `slot`.
  void update(Signal signal, I32 slot, llvm::function_ref<F32(F32, int)> next) const {
    if (!keeps(signal)) return;
    std::vector<F32> values = loadFloats(ledger_.signal(signal, slot), 4);
    for (int i = 0; i < 4; ++i) values[i] = next(values[i], i);
    storeFloats(ledger_.signal(signal, slot), values);
  }

  void countObservers(I32 slot) const {
    const Words positions = loadWords(ledger_.position(slot), 4);
    update(Signal::Queries, slot, [&](F32 old, int i) { return old + observers(positions[i]); });
  }

  // Each thread takes four slots. Slots past the end may get any numbers.
  void addObserved(const Slots& skipped, F32 decay) const {
    const I32 gap = skipped.end - skipped.begin;
    step_.team.eachThread(divideUp(step_.newLength() - gap, 4), [&](I32 index) {
      const I32 slot = index * 4 + select(index * 4 < skipped.begin, I32(0), gap);
      const Words positions = loadWords(ledger_.position(slot), 4);
      std::vector<Var<F32>> sum(4, Var<F32>(0.0F));
      std::vector<Var<F32>> last = sum;
      std::vector<Var<F32>> largest = sum;
      const auto addHead = [&](I32 head) {
        const std::vector<F32> attention = attentionOf(head, slot, positions);
        for (int i = 0; i < 4; ++i) sum[i] = sum[i] + attention[i];
        if (keeps(Signal::LastAttention)) {
          const auto lasts = loadFloats(ledger_.scratch(arrays_.observedLast + head, slot), 4);
          for (int i = 0; i < 4; ++i) last[i] = last[i] + lasts[i];
        }
        if (keeps(Signal::MaxAttention)) {
          const auto scored = loadFloats(ledger_.scratch(arrays_.observedMost + head, slot), 4);
          for (int i = 0; i < 4; ++i) {
            largest[i] = max(largest[i], select(observation_.byLogits, attention[i], scored[i]));
          }
        }
        when(keeps(Signal::Votes) ? observation_.inPrompt : Bool(false), [&] {
          std::vector<F32> sums = loadFloats(ledger_.at(arrays_.headSums + head, slot), 4);
          for (int i = 0; i < 4; ++i) sums[i] = sums[i] + attention[i];
          storeFloats(ledger_.at(arrays_.headSums + head, slot), sums);
        });
      };
      const int ratio = step_.layer.headRatio();
      if (arrays_.readsAttention) loop(0, ratio, 1, addHead, std::min(ratio, 8));
      update(Signal::Attention, slot, [&](F32 old, int i) { return fma(old, decay, sum[i]); });
      update(Signal::LastAttention, slot,
             [&](F32 /*old*/, int i) { return select(observation_.byLogits, sum[i], last[i]); });
      update(Signal::MaxAttention, slot, [&](F32 old, int i) { return max(old, largest[i]); });
      countObservers(slot);
    });
  }

  [[nodiscard]] std::vector<F32> attentionOf(I32 head, I32 slot, const Words& positions) const {
    std::vector<F32> values = loadFloats(ledger_.scratch(arrays_.observed + head, slot), 4);
    const F32 normalizer = loadFloat(ledger_.scratch(arrays_.normalizers, head));
    for (int i = 0; i < 4; ++i) {
      const F32 probability = select(positions[i] >= step_.visibility().oldest(seen_),
                                     exp2(max(values[i] - normalizer, -200.0F)), F32(0.0F));
      values[i] = select(observation_.byLogits, probability, values[i]);
    }
    return values;
  }

  // How many tokens of the step are observed and see the position.
  [[nodiscard]] F32 observers(I32 position) const {
    const I32 token = position - step_.header.position;
    const I32 end =
        step_.visibility().endOfViewers(step_.header.position, token, step_.item.tokens);
    return toFloat(max(end - max(token, observation_.firstToken), 0));
  }

  void vote() const {
    syncBlock();
    const I32 slots = step_.newLength();
    const I32 votes = budgetOf(step_).votes;
    const bool ignoresWindows = step_.layer.eviction->scope == Eviction::Scope::OneSet;
    const I32 oldest = ignoresWindows ? I32(0) : step_.visibility().oldest(seen_);
    step_.team.eachThread(slots,
                          [&](I32 slot) { store(ledger_.signal(Signal::Votes, slot), F32(0.0F)); });
    loop(0, step_.layer.headRatio(), 1, [&](I32 head) {
      const auto isChosen = [&](I32 slot, const Words& cut) {
        const I32 key = keyOf(loadFloat(ledger_.at(arrays_.headSums + head, slot)));
        const Bool live = loadWord(ledger_.position(slot)) >= oldest;
        return isWithin({select(live, -1 - key, I32(kNoCandidate)), 0 - slot}, cut);
      };
      const Words best = findCut(2, votes, [&](const Words& cut) {
        return crowd_.count(slots, [&](I32 slot) { return isChosen(slot, cut); });
      });
      step_.team.eachThread(slots, [&](I32 slot) {
        const Address count = ledger_.signal(Signal::Votes, slot);
        when(isChosen(slot, best), [&] { store(count, loadFloat(count) + 1.0F); });
      });
    });
  }

  const Step& step_;
  const Crowd& crowd_;
  const Hints& hints_;
  const Ledger& ledger_;
  const LedgerLayout& arrays_;
  Observation observation_;
  PackedLogits packed_;
  I32 seen_;
};

}  // namespace

void recordStep(const Step& step, const Crowd& crowd, Address header, const Hints& hints) {
  Recorder(step, crowd, hints).record(header);
}

}  // namespace kvx::ir

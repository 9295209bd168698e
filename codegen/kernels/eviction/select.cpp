// Decides whether a policy is due, and which tokens go.
#include "codegen/kernels/eviction/cut.h"
#include "codegen/kernels/eviction/phases.h"
#include "codegen/kernels/eviction/token_set.h"

namespace kvx::ir {
namespace {

class Selector {
 public:
  Selector(const Step& step, const Crowd& crowd, Address header, Bool atOnce)
      : step_(step),
        eviction_(*step.layer.eviction),
        crowd_(crowd),
        header_(header),
        budget_(budgetOf(step)),
        atOnce_(atOnce) {}

  void chooseInOneSet() const {
    const TokenSet set(step_, crowd_, header_, 0);
    const I32 live = set.countLive();
    const I32 excess = excessOf(live, 1);
    if (eviction_.hasThreshold) {
      when(mayEvict(live, 1), [&] { cutAtThreshold(set, excess); });
      return;
    }
    when(excess > 0, [&] {
      const I32 count = set.number();
      // A decode step evicts one token, which the one pass over the priorities finds.
      Var<I32> lowestKey = kNoCandidate;
      Var<I32> lowestIndex = kNoCandidate;
      const I32 end = select(excess == 1, set.beginOfRecent(count, budget_.recent), count);
      set.forEachPriority(count, end, [&](I32 index, I32 position, F32 priority) {
        const I32 key = candidateKey(position, priority);
        lowestIndex = select(key < lowestKey, index, lowestIndex);
        lowestKey = min(key, lowestKey);
        when(excess > 1, [&] { store(set.key(index), key); });
      });
      when(
          excess == 1,
          [&] {
            const Bool ties = lowestKey == crowd_.least(lowestKey);
            const I32 index = crowd_.least(select(ties, lowestIndex, I32(kNoCandidate)));
            when(step_.team.thread == 0, [&] { set.evict(index); });
          },
          [&] { eachOfLowest(set, count, excess, [&](I32 index) { set.evict(index); }); });
      set.countEvicted(excess);
    });
  }

  void chooseUnderSharedBudget() const {
    const I32 heads = step_.policy.peerCount;
    Var<I32> live = 0;
    eachSet([&](const TokenSet& set, I32 /*head*/) { live = live + set.countLive(); });
    Var<I32> excess = excessOf(live, heads);
    when(eviction_.hasThreshold ? mayEvict(live, heads) : excess > 0, [&] {
      Var<I32> below = 0;
      eachSet([&](const TokenSet& set, I32 /*head*/) {
        keyAllButTheSure(set);
        if (eviction_.hasThreshold) below = below + countBelowThreshold(set, set.indices());
      });
      excess = max(excess, below);
    });
    when(excess > 0, [&] {
      const auto keysOf = [](const TokenSet& set, I32 head, I32 index) {
        return Words{loadWord(set.key(index)), set.position(index), 0 - head};
      };
      const Words lowest = findCut(3, excess, [&](const Words& cut) {
        Var<I32> within = 0;
        eachSet([&](const TokenSet& set, I32 head) {
          step_.team.eachThread(set.indices(), [&](I32 index) {
            within = within + select(isWithin(keysOf(set, head, index), cut), I32(1), I32(0));
          });
        });
        return crowd_.sum(within);
      });
      eachSet([&](const TokenSet& set, I32 head) {
        set.countEvicted(crowd_.count(set.indices(), [&](I32 index) {
          const Bool goes = isWithin(keysOf(set, head, index), lowest);
          when(goes, [&] { set.evict(index); });
          return goes;
        }));
      });
    });
  }

 private:
  void eachSet(llvm::function_ref<void(const TokenSet&, I32)> body) const {
    loop(0, step_.policy.peerCount, 1,
         [&](I32 head) { body(TokenSet(step_, crowd_, header_, head), head); });
  }

  // Whether `heads` head streams with `live` tokens in all may lose any in this step.
  [[nodiscard]] Bool mayEvict(I32 live, I32 heads) const {
    const I32 seen = step_.header.seen;
    const I32 prompt = step_.policy.promptEnd;
    const bool always = eviction_.when == Eviction::When::Always;
    const bool waits = eviction_.observedQueries > 0 || eviction_.signals.contains(Signal::Votes);
    const Bool inTime = !always ? seen == prompt : waits ? seen >= prompt : Bool(true);
    return (inTime | atOnce_) & (live / heads >= budget_.minLength);
  }

  // How many of those tokens the budget has no room for. It is compared per head stream, since its
  // product with their number could overflow.
  [[nodiscard]] I32 excessOf(I32 live, I32 heads) const {
    const bool always = eviction_.when == Eviction::When::Always;
    const I32 slack = always ? select(atOnce_, I32(0), budget_.slack) : I32(0);
    const Bool due = mayEvict(live, heads) & (divideUp(live, heads) - budget_.total > slack);
    return select(due, live - budget_.total * heads, I32(0));
  }

  [[nodiscard]] I32 countBelowThreshold(const TokenSet& set, I32 count) const {
    const I32 threshold = keyOf(budget_.threshold);
    return crowd_.count(count, [&](I32 index) { return loadWord(set.key(index)) < threshold; });
  }

  // The tokens below the threshold are the lowest, so they only make the cut deeper.
  void cutAtThreshold(const TokenSet& set, I32 excess) const {
    const I32 count = storeKeys(set);
    const I32 wanted = max(excess, countBelowThreshold(set, count));
    when(wanted > 0, [&] {
      eachOfLowest(set, count, wanted, [&](I32 index) { set.evict(index); });
      set.countEvicted(wanted);
    });
  }

  [[nodiscard]] I32 candidateKey(I32 position, F32 priority) const {
    return select(within(position, budget_.pinFirst, step_.header.seen - budget_.recent),
                  keyOf(priority), I32(kNoCandidate));
  }

  // A thread reads only the sort keys that it wrote.
  void eachOfLowest(const TokenSet& set, I32 count, I32 wanted, llvm::function_ref<void(I32)> body,
                    bool highest = false) const {
    const auto isChosen = [&](I32 index, const Words& cut) {
      const I32 key = loadWord(set.key(index));
      const Words reversed{select(key == kNoCandidate, key, -1 - key), 0 - index};
      return isWithin(highest ? reversed : Words{key, index}, cut);
    };
    const Words found = findCut(2, wanted, [&](const Words& cut) {
      return crowd_.count(count, [&](I32 index) { return isChosen(index, cut); });
    });
    step_.team.eachThread(count,
                          [&](I32 index) { when(isChosen(index, found), [&] { body(index); }); });
  }

  // Gives the number of the set's indices.
  [[nodiscard]] I32 storeKeys(const TokenSet& set) const {
    const I32 count = set.number();
    set.forEachPriority(count, count, [&](I32 index, I32 position, F32 priority) {
      store(set.key(index), candidateKey(position, priority));
    });
    return count;
  }

  void keyAllButTheSure(const TokenSet& set) const {
    const I32 count = storeKeys(set);
    const auto protect = [&](I32 index) { store(set.key(index), I32(kNoCandidate)); };
    eachOfLowest(set, count, budget_.sure, protect, true);
  }

  const Step& step_;
  const Eviction& eviction_;
  const Crowd& crowd_;
  Address header_;
  BudgetRecord budget_;
  Bool atOnce_;
};

}  // namespace

void selectTokens(const Step& step, const Crowd& crowd, Address header, Bool atOnce) {
  const Selector selector(step, crowd, header, atOnce);
  if (step.layer.eviction->scope == Eviction::Scope::SharedBudget) {
    selector.chooseUnderSharedBudget();
  } else {
    selector.chooseInOneSet();
  }
}

}  // namespace kvx::ir

// Wins back the pages that eviction and sliding windows have emptied.
//
// Groups of one channel lose a little each time they are quantized again, so only pages as sparse
// as need be are touched. Nearly full ones wait until there are many holes, which regular merges of
// the others make rare.
#include "codegen/kernels/eviction/holdings.h"
#include "codegen/kernels/eviction/phases.h"
#include "codegen/kernels/store/flush.h"

namespace kvx::ir {
namespace {

// Holes may grow to this fraction of the live tokens, and are then cut to a third of it.
constexpr int kLivePerHole = 16;
constexpr int kSparsenessSteps = 8;

class Repacker {
 public:
  Repacker(const Step& step, const Crowd& crowd, Holdings& holdings, const BlockScratch& scratch)
      : step_(step),
        team_(step.team),
        crowd_(crowd),
        holdings_(holdings),
        scratch_(scratch),
        pageTokens_(step.layout.tokens),
        keptPages_(roundUp(step.layer.exactFirst, pageTokens_) / pageTokens_),
        pages_(min(holdings.flushed[kKeys], holdings.flushed[kValues]) / pageTokens_) {}

  void repack(Bool merges) {
    const I32 expired = expiredPages();
    const I32 tolerated =
        max((holdings_.slots() - holdings_.holes) / kLivePerHole, 2 * pageTokens_);
    // A launch waits for its slowest head stream, so head streams repack in the same steps. In one
    // step of each period they repack a little early, and in the others only if they are far
    // behind.
    const I32 period = I32(1) << (exponentOf(toFloat(tolerated)) - 1);
    const I32 many = select(isInPhase(period), tolerated - period / 2, tolerated + period);
    const I32 enough = select(isInPhase(period / 2), min(many, pageTokens_ * 3 / 2), many);
    const Bool mayMerge = merges & (holdings_.holes >= enough);
    when(mayMerge | (expired > keptPages_), [&] {
      const I32 holes = countTokens(expired, mayMerge);
      when(holes >= enough, [&] {
        if (!step_.layer.freesEvicted()) return;  // its pages have no form that a merge could write
        Var<I32> sparseness = kSparsenessSteps - 1;
        when(holes >= many,
             [&] { sparseness = sparsenessToFree(divideUp(holes - tolerated / 3, pageTokens_)); });
        merge(sparseness);
      });
      when((holes >= enough) | (expired > keptPages_), [&] { removeEmptyPages(); });
    });
  }

 private:
  // `period` is a power of two. A policy with slack evicts only once in so many steps.
  [[nodiscard]] Bool isInPhase(I32 period) const {
    return (step_.header.laterSteps & (period - 1)) <= budgetOf(step_).slack;
  }

  [[nodiscard]] Address tokensIn(I32 page) const { return step_.ledger->temporary(0, page); }

  // No other token can move into an exact first slot, since it has no 16-bit row.
  [[nodiscard]] Bool isFixed(I32 slot) const {
    return keptPages_ > 0 ? slot < step_.layer.exactFirst : Bool(false);
  }

  // The first pages, which neither the sliding window nor a drop can reach again.
  [[nodiscard]] I32 expiredPages() const {
    // Layers that keep one set must hold the same tokens whenever they next choose together.
    if (step_.layer.window == 0 || step_.layer.eviction->scope == Eviction::Scope::OneSet) return 0;
    const I32 reach =
        step_.visibility().oldest(max(step_.header.seen - step_.constants.maxDrop, 0));
    const I32 ringTokens = max(step_.rings.tokens(kKeys), step_.rings.tokens(kValues));
    const I32 behindRings = min(pages_, max(holdings_.slots() - ringTokens, 0) / pageTokens_);
    Var<I32> expired = 0;
    when(reach > 0, [&] {
      expired = crowd_.count(behindRings, [&](I32 page) {
        const I32 last = page * pageTokens_ + (pageTokens_ - 1);
        return positionOf(loadWord(step_.ledger->position(last))) < reach;
      });
    });
    return expired;
  }

  // Gives the holes in the pages that have not expired; none are counted unless `seesHoles`.
  [[nodiscard]] I32 countTokens(I32 expired, Bool seesHoles) const {
    Var<I32> holes = 0;
    team_.eachThread(pages_, [&](I32 page) {
      const Bool hasExpired = within(page, keptPages_, expired);
      Var<I32> missing = 0;
      const auto addHoles = [&](I32 token) {
        I32 slot = page * pageTokens_ + token;
        for (const I32 word : loadWords(step_.ledger->position(slot), 4)) {
          missing = missing + select(isFixed(slot), I32(0), word >> 31);
          slot = slot + 1;
        }
      };
      loop(0, select(seesHoles & !hasExpired, I32(pageTokens_), I32(0)), 4, addHoles,
           team_.target.unrolls ? 4 : 1);
      store(tokensIn(page), select(hasExpired, I32(0), pageTokens_ - missing));
      holes = holes + missing;
    });
    return crowd_.sum(holes);
  }

  struct Run {
    I32 begin, end;
    I32 tokens, occupied;  // pages that hold any
  };

  // Calls `body` for each longest run of pages with at most `sparseness` eighths of their tokens.
  void eachRun(I32 sparseness, llvm::function_ref<void(const Run&)> body) const {
    Var<I32> begin = 0;
    Var<I32> tokens = 0;
    Var<I32> occupied = 0;
    loop(0, pages_ + 1, 1, [&](I32 page) {
      const I32 held = loadWord(tokensIn(min(page, pages_ - 1)));
      const Bool joins = (page < pages_) & (held * kSparsenessSteps <= sparseness * pageTokens_);
      when(!joins & (begin < page), [&] { body({begin, page, tokens, occupied}); });
      begin = select(joins, begin, page + 1);
      tokens = select(joins, tokens + held, I32(0));
      occupied = select(joins, occupied + min(held, 1), I32(0));
    });
  }

  [[nodiscard]] I32 sparsenessToFree(I32 wantedPages) const {
    Var<I32> sparseness = -1;
    Var<I32> freed = -1;
    loopWhile([&] { return (freed < wantedPages) & (sparseness < kSparsenessSteps); },
              [&] {
                sparseness = sparseness + 1;
                freed = 0;
                eachRun(sparseness, [&](const Run& run) {
                  freed = freed + (run.end - run.begin) - divideUp(run.tokens, pageTokens_);
                });
              });
    return sparseness;
  }

  void merge(I32 sparseness) const {
    eachRun(sparseness, [&](const Run& run) {
      when(divideUp(run.tokens, pageTokens_) < run.occupied, [&] { mergeRun(run); });
    });
  }

  // Each new page uses up an old one, which is then the spare for the next.
  void mergeRun(const Run& run) const {
    const I32 first = run.begin * pageTokens_;
    const I32 written = divideUp(run.tokens, pageTokens_);
    const I32 end = first + compact(step_, crowd_, {first, run.end * pageTokens_}, [&](I32 slot) {
                      return (isLive(step_, slot) | isFixed(slot)) &
                             (loadWord(tokensIn(slot / pageTokens_)) > 0);
                    });
    // The last page is filled up with dead copies of its last token, which widen no group.
    team_.eachThread(first + written * pageTokens_ - end, [&](I32 index) {
      store(originOf(step_, end + index), loadWord(originOf(step_, end - 1)));
      store(step_.ledger->position(end + index),
            evicted(positionOf(loadWord(step_.ledger->position(end - 1)))));
    });
    team_.eachThread(run.end - run.begin, [&](I32 index) {
      store(tokensIn(run.begin + index), clamp(run.tokens - index * pageTokens_, 0, pageTokens_));
    });
    syncBlock();
    loop(run.begin, run.begin + written, 1, [&](I32 page) {
      const I32 spare = holdings_.pages - 1;
      rewritePage(step_, step_.page(spare), originOf(step_, page * pageTokens_), scratch_);
      syncBlock();
      when(team_.thread == 0, [&] { swapPages(page, spare); });
      syncBlock();
    });
  }

  void swapPages(I32 a, I32 b) const {
    const Words first = loadWords(step_.table.entry(a), 2);
    storeWords(step_.table.entry(a), loadWords(step_.table.entry(b), 2));
    storeWords(step_.table.entry(b), first);
  }

  // Moves the table's entries, and gives the number removed. `originOf` then has each full or
  // partly filled page's old index.
  [[nodiscard]] I32 removeFromTable() const {
    const auto freed = [&](I32 index) {
      return originOf(step_, step_.ledger->capacity / 2 + index * 2);
    };
    const auto stays = [&](I32 page) {
      return (page >= pages_) | (loadWord(tokensIn(min(page, pages_ - 1))) > 0);
    };
    const I32 kept = crowd_.rank(0, holdings_.pages, stays, [&](I32 page, Bool isKept, I32 rank) {
      const Words entry = loadWords(step_.table.entry(page), 2);
      syncBlock();
      when(isKept, [&] { storeWords(step_.table.entry(rank), entry); });
      when(isKept & (page * pageTokens_ < holdings_.slots()),
           [&] { store(originOf(step_, rank), page); });
      when(!stays(page), [&] { storeWords(freed(page - rank - 1), entry); });
    });
    team_.eachThread(holdings_.pages - kept, [&](I32 index) {
      storeWords(step_.table.entry(kept + index), loadWords(freed(index), 2));
    });
    return holdings_.pages - kept;
  }

  void removeEmptyPages() {
    const I32 removed = removeFromTable() * pageTokens_;
    const I32 slots = holdings_.slots() - removed;
    const Ledger& ledger = *step_.ledger;
    const I32 unmoved = crowd_.count(divideUp(slots, pageTokens_), [&](I32 page) {
      return loadWord(originOf(step_, page)) == page;
    });
    loop(unmoved * pageTokens_, slots, 4 * team_.threads, [&](I32 first) {
      const I32 slot = first + team_.thread * 4;
      const I32 page = loadWord(originOf(step_, min(slot, slots - 1) / pageTokens_));
      const I32 origin = select(slot < slots, page * pageTokens_ + slot % pageTokens_, I32(0));
      loop(0, ledger.layout.movedWords, 1, [&](I32 array) {
        const Words words = loadWords(ledger.at(array, origin), 4);
        syncBlock();
        when(slot < origin, [&] { storeWords(ledger.at(array, slot), words); });
      });
    });
    syncBlock();
    holdings_.holes = crowd_.count(slots, [&](I32 slot) { return !isLive(step_, slot); });
    holdings_.length = holdings_.length - removed;
    holdings_.removed = removed;
    for (const Side side : {kKeys, kValues}) {
      holdings_.flushed[side] = holdings_.flushed[side] - removed;
    }
  }

  const Step& step_;
  const Team& team_;
  const Crowd& crowd_;
  Holdings& holdings_;
  BlockScratch scratch_;
  int pageTokens_;
  int keptPages_;  // that have exact first slots, and never expire
  I32 pages_;      // that are full
};

}  // namespace

void repack(const Step& step, const Crowd& crowd, Holdings& holdings, Bool merges,
            const BlockScratch& scratch) {
  Repacker(step, crowd, holdings, scratch).repack(merges);
}

}  // namespace kvx::ir

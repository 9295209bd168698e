#include "codegen/kernels/attention/meeting.h"

#include "codegen/kernels/arrival.h"

namespace kvx::ir {
namespace {

// The item's first counter holds three counts of pieces. Its second counts the volunteers that
// have seen all pieces arrive, and the last of those sets both back to zero.
enum Count : int { kArrived, kStarted, kVolunteers };  // NOLINT(performance-enum-size)
constexpr int kCountBits = 10;
static_assert(KVX_ABI_MOST_PIECES < 1 << kCountBits);

constexpr int one(Count count) { return 1 << count * kCountBits; }
I32 countOf(I32 counts, Count count) { return (counts >> count * kCountBits) % (1 << kCountBits); }

}  // namespace

void Meeting::noteStart(const Work& work, Bool isLarge) {
  if (!work.team.target.keepsBlocksRunning) return;
  when(isLarge & (work.team.thread == 0),
       [&] { atomic(lane::Atomic::Add, work.item.counter, one(kStarted)); });
}

Meeting::Meeting(const Work& work, Bool isLarge) : work_(work) {
  if (!work.team.target.keepsBlocksRunning) return;
  when(isLarge & (work.team.thread == 0) & !isNonZero(work.item.next),
       [&] { counts_ = loadWords(work.item.counter, 1, Access::Coherent)[0]; });
}

MergeShare Meeting::arrive(Address flag) const {
  const Team& team = work_.team;
  const Address counter = work_.item.counter;
  const I32 pieces = work_.item.pieces;
  if (!team.target.keepsBlocksRunning) {
    const Bool last = arrivesLast(team, counter, pieces, flag);
    return {0, select(last & (pieces > 1), I32(1), I32(0)), last};
  }

  Var<I32> index = 0;
  Var<I32> of = 0;
  Var<Bool> last = true;
  when(pieces > 1, [&] {
    syncBlock();
    when(team.thread == 0, [&] {
      const Bool volunteers = countOf(counts_, kStarted) == pieces;
      const I32 mine = select(volunteers, I32(one(kVolunteers)), I32(0)) + one(kArrived);
      const I32 onArrival = atomic(lane::Atomic::Arrive, counter, mine) + mine;
      Var<I32> counts = onArrival;
      loopWhile([&] { return volunteers & (countOf(counts, kArrived) != pieces); },
                [&] { counts = acquire(counter); });
      // One word passes the counts at this arrival to the other threads. They do not need kStarted,
      // so that field carries the final number of volunteers, or 0 if this block is not one.
      const I32 all = select(volunteers, countOf(counts, kVolunteers), I32(0));
      store(flag, onArrival + (all - countOf(onArrival, kStarted)) * one(kStarted));
    });
    syncBlock();
    const I32 told = loadWord(flag);
    const I32 volunteers = countOf(told, kStarted);
    last = countOf(told, kArrived) == pieces;
    const Bool alone = last & (countOf(told, kVolunteers) == 0);
    index = max(countOf(told, kVolunteers) - 1, 0);
    of = select(alone, I32(1), volunteers);
    // The last warp has the least to merge.
    when((of > 0) & (team.thread == team.threads - 1), [&] {
      Var<Bool> leavesLast = true;
      when(of > 1, [&] { leavesLast = atomic(lane::Atomic::Arrive, counter + 4, 1) == of - 1; });
      when(leavesLast, [&] { storeWords(counter, {I32(0), I32(0)}); });
    });
  });
  return {index, of, last};
}

}  // namespace kvx::ir

// Puts a head stream in order after a policy has chosen, or after a drop.
#include <numeric>

#include "codegen/kernels/eviction/holdings.h"
#include "codegen/kernels/eviction/phases.h"

namespace kvx::ir {
namespace {

// How far the residual buffer's rule flushes a side that is already flushed up to `from`. The rule
// counts only live tokens, as far as the ring has room for the holes among them.
I32 flushedFrom(const Step& step, const Crowd& crowd, Side side, I32 from, I32 slots) {
  const TensorLayout& tensor = step.layout[side];
  if (tensor.spareTokens == 0) return from + flushedAt(tensor, slots - from);
  const int longest = longestResidual(tensor) + tensor.spareTokens;
  const I32 holes = crowd.count(min(slots - from, longest),
                                [&](I32 index) { return !isLive(step, from + index); });
  Var<I32> left = flushedAt(tensor, slots - from - holes);
  Var<I32> passed = 0;
  Var<I32> end = from;
  loopWhile([&] { return (left > 0) & (passed < holes); },
            [&] {
              const I32 live = select(isLive(step, end), I32(1), I32(0));
              left = left - live;
              passed = passed + (1 - live);
              end = end + 1;
            });
  const int group = tensor.spec->tokensTogether();
  return max((end + left) / group, divideUp(max(slots - longest, 0), group)) * group;
}

// Ring rows move down in order, so none is written before it is read.
void moveRows(const Step& step, Side side, const Slots& range) {
  const Team& team = step.team;
  const int width = std::gcd(step.layout[side].dim, 8);
  const int perRow = step.layout[side].dim / width;
  const I32 count = (range.end - range.begin) * perRow;
  loop(0, count, team.threads, [&](I32 first) {
    const I32 index = min(first + team.thread, count - 1);
    const I32 slot = range.begin + index / perRow;
    const I32 offset = index % perRow * (2 * width);
    const Address from = step.rings.row(side, loadWord(originOf(step, slot))) + offset;
    const Words words = width == 1 ? Words{loadHalf(from)} : loadWords(from, width / 2);
    syncBlock();
    const Address to = step.rings.row(side, slot) + offset;
    when(first + team.thread < count,
         [&] { width == 1 ? storeHalf(to, words[0]) : storeWords(to, words); });
  });
}

// Tokens that were evicted before either their key or their value was quantized leave no trace.
void closeExactHoles(const Step& step, const Crowd& crowd, Holdings& holdings) {
  const I32 begin = max(holdings.flushed[kKeys], holdings.flushed[kValues]);
  const I32 end = holdings.slots();
  Var<I32> mine = end;
  loop(begin + step.team.thread, end, step.team.threads,
       [&](I32 slot) { mine = select(isLive(step, slot), mine, min(mine, slot)); });
  const I32 first = crowd.least(mine);
  when(first < end, [&] {
    const I32 old = max(holdings.length - first, 0);
    const I32 oldHoles = crowd.count(old, [&](I32 index) { return !isLive(step, first + index); });
    const I32 kept =
        compact(step, crowd, {first, end}, [&](I32 slot) { return isLive(step, slot); });
    holdings.length = holdings.length - oldHoles;
    holdings.pending = first + kept - holdings.length;
    holdings.holes = holdings.holes - (end - first - kept);
    for (const Side side : {kKeys, kValues}) {
      if (longestResidual(step.layout[side]) > 0) moveRows(step, side, {first, holdings.length});
    }
  });
}

void takeSupply(const Step& step, Holdings& holdings) {
  const LedgerRecord& policy = step.policy;
  const I32 count = policy.supplied - step.header.takenPages;
  const Address supply =
      Address(policy.supply).at(step.arguments.layer, (policy.supplyMask + 1) * 8);
  step.team.eachThread(count, [&](I32 index) {
    const Address entry = supply.at((step.header.takenPages + index) & policy.supplyMask, 8);
    storeWords(step.table.entry(holdings.pages + index), loadWords(entry, 2));
  });
  holdings.pages = holdings.pages + count;
  syncBlock();
}

void returnPages(const Step& step, Holdings& holdings) {
  const LedgerRecord& policy = step.policy;
  const I32 ahead = max(policy.covered - step.header.seen, 0);
  const I32 kept = min(holdings.pages, divideUp(holdings.slots() + ahead, step.layout.tokens) + 1);
  syncBlock();
  step.team.eachThread(holdings.pages - kept, [&](I32 index) {
    const Words page = loadWords(step.table.entry(kept + index), 2);
    const I32 entry = atomic(lane::Atomic::Add, policy.returnedCount, 1) & policy.returnedMask;
    storeWords(Address(policy.returned).at(entry, sizeof(kvx_abi_returned)),
               {page[0], page[1], policy.tag, step.arguments.layer + 1});
  });
  holdings.pages = kept;
}

Bool hasJustEvicted(const Step& step) { return step.header.settled[kKeys] == kJustEvicted; }

void settle(const Step& step, const Crowd& crowd, Holdings& holdings, Address header) {
  const Bool justEvicted = hasJustEvicted(step);
  std::array<I32, 2> next, settled;
  for (const Side side : {kKeys, kValues}) {
    next[side] = flushedFrom(step, crowd, side, holdings.flushed[side], holdings.slots());
    settled[side] = select(justEvicted, next[side], step.header.settled[side] - holdings.removed);
  }
  returnPages(step, holdings);
  when(step.team.thread == 0, [&] {
    store(header + offsetof(kvx_abi_header, length), holdings.length);
    store(header + offsetof(kvx_abi_header, pending), holdings.pending);
    store(header + offsetof(kvx_abi_header, holes), holdings.holes);
    store(header + offsetof(kvx_abi_header, removed_slots),
          step.header.removedSlots + holdings.removed);
    store(header + offsetof(kvx_abi_header, held_pages), holdings.pages);
    store(header + offsetof(kvx_abi_header, taken_pages), step.policy.supplied);
    for (const Side side : {kKeys, kValues}) {
      store(header + (offsetof(kvx_abi_header, flushed) + 4L * side), holdings.flushed[side]);
      store(header + (offsetof(kvx_abi_header, settled) + 4L * side), settled[side]);
      store(header + (offsetof(kvx_abi_header, next_flushed) + 4L * side), next[side]);
    }
  });
}

}  // namespace

void tidyHead(const Step& step, const Crowd& crowd, Address header, const BlockScratch& scratch) {
  Holdings holdings(step.header);
  const Bool frees = step.layer.eviction->simulates ? Bool(false) : hasJustEvicted(step);
  takeSupply(step, holdings);
  when(frees, [&] { closeExactHoles(step, crowd, holdings); });
  repack(step, crowd, holdings, frees, scratch);
  // Quantizing needs nearly all the registers, so the records are read again after it.
  settle(Step(step, step.records), crowd, holdings, header);
}

// The pages already hold the right codes, so only the `flushed` counts change. Each goes back to
// the oldest slot from which the ring has every row, and then forward by the residual buffer's
// rule.
void dropTokens(const Step& step, const Crowd& crowd, Address header, I32 tokens) {
  const I32 length = step.header.length - tokens;
  std::array<I32, 2> flushed;
  for (const Side side : {kKeys, kValues}) {
    const TensorLayout& tensor = step.layout[side];
    const I32 settled = step.header.settled[side];
    const I32 was = step.header.flushed[side];
    const I32 oldest = max(length - (longestResidual(tensor) + tensor.spareTokens), 0);
    const I32 from = select(settled >= oldest, settled,
                            was - max(was - oldest, 0) / flushUnit(tensor) * flushUnit(tensor));
    flushed[side] = min(was, flushedFrom(step, crowd, side, from, length));
  }
  syncBlock();
  when(step.team.thread == 0, [&] {
    store(header + offsetof(kvx_abi_header, length), length);
    store(header + offsetof(kvx_abi_header, position), step.header.position - tokens);
    store(header + offsetof(kvx_abi_header, seen), step.header.position - tokens);
    for (const Side side : {kKeys, kValues})
      store(header + (offsetof(kvx_abi_header, flushed) + 4L * side), flushed[side]);
  });
}

}  // namespace kvx::ir

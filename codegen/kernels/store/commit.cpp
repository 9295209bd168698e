#include "codegen/kernels/store/commit.h"

#include "codegen/kernels/arrival.h"

namespace kvx::ir {
namespace {

Bool hasRoom(const Step& step, Side side) {
  return step.newLength() - step.header.flushed[side] <= step.rings.tokens(side);
}

// `thread` of `threads` copies its share of the rows that stay in the ring.
void storeRows(const Step& step, Side side, I32 thread, int threads) {
  const I32 rows = min(step.newTokens(), step.rings.tokens(side));
  copyRows(
      step.layout[side], step.newLength(), rows, thread, threads,
      [&](I32 slot) { return step.stepRow(side, slot); },
      [&](I32 slot) { return step.rings.row(side, slot); });
}

// Tells the host of the pages that neither the sliding window nor a drop can reach again.
void retirePages(const Step& step) {
  const I32 shortest = max(step.newLength() - step.constants.maxDrop, 0);
  const I32 flushed =
      min(flushedAt(step.layout.keys, shortest), flushedAt(step.layout.values, shortest));
  const I32 pages = min(step.visibility().oldest(shortest), flushed) / step.layout.tokens;
  when(pages > step.header.retiredPages, [&] {
    store(step.record + offsetof(kvx_abi_header, retired_pages), pages);
    storeWords(Address(step.item.retired).at(step.arguments.layer, sizeof(kvx_abi_retired)),
               {pages, step.item.owner});
  });
}

void advanceHeader(const Step& step) {
  static_assert(offsetof(kvx_abi_header, position) == 12);
  const Address header = step.record;
  storeWords(header, {step.newLength(), step.newFlushed(kKeys), step.newFlushed(kValues),
                      step.header.position + step.item.tokens});
  if (step.layer.eviction) {
    store(header + offsetof(kvx_abi_header, pending), I32(0));
  } else if (step.layer.window > 0) {
    retirePages(step);
  }
}

}  // namespace

void storeRowsEarly(const Step& step) {
  const Team& team = step.team;
  for (const Side side : {kKeys, kValues}) {
    if (longestResidual(step.layout[side]) == 0) continue;
    // The sides start at different warps, so that one token's rows are copied at the same time.
    const I32 thread = (team.thread + (team.threads - side * kLanes)) % team.threads;
    when((step.item.flushPart == 0) & hasRoom(step, side),
         [&] { storeRows(step, side, thread, team.threads); });
  }
}

void finishStep(const Step& step, Address flag) {
  const Team& team = step.team;
  const Address arrivals = step.record + offsetof(kvx_abi_header, arrivals);
  when(arrivesLast(team, arrivals, step.item.finishers, flag), [&] {
    for (const Side side : {kKeys, kValues}) {
      if (longestResidual(step.layout[side]) == 0) continue;
      when(!hasRoom(step, side), [&] { storeRows(step, side, team.thread, team.threads); });
    }
    // The last thread does this, since the first warps may still be writing the output.
    when(team.thread == team.threads - 1, [&] { advanceHeader(step); });
  });
}

}  // namespace kvx::ir

#include "codegen/kernels/store/flush.h"

#include <numeric>

namespace kvx::ir {
namespace {

// A run is the fewest tokens that make whole groups and whole words, so one warp can write it
// alone. Warps that share a mean's tokens each find that mean, which a large flush cannot afford.
int runTokensOf(const TensorLayout& tensor, FlushSize size) {
  return std::lcm(tensor.stripTokens, size == FlushSize::Many ? tensor.spec->tokensTogether()
                                                              : tensor.spec->groupTokens);
}

void keepFirstRows(const Step& step, Side side) {
  const int dim = step.layout[side].dim;
  const I32 begin = step.header.flushed[side];
  const I32 rows = max(min(step.newFlushed(side), step.layer.exactFirst) - begin, 0);
  step.team.eachThread(select(step.item.flushPart == 0, rows * dim, I32(0)), [&](I32 index) {
    const I32 slot = begin + index / dim;
    const I32 byte = index % dim * 2;
    storeHalf(step.rings.firstRow(side, slot) + byte, loadHalf(step.exactRow(side, slot) + byte));
  });
}

}  // namespace

void flushSlots(const Work& work, const Source& source, Address scratch, FlushSize size,
                llvm::function_ref<Slots(Side)> slotsOf) {
  const Team& team = work.team;
  // Warps that cannot synchronize alone all do the same work, and store the same words.
  const int warps = team.warpsSyncAlone() ? team.warps : 1;
  const I32 workers = work.item.flushParts * warps;
  // Runs are dealt out in turn, starting from the last warp, which has the fewest pages to attend
  // to.
  I32 turn = work.item.flushPart * warps + (warps > 1 ? warps - 1 - team.warp : I32(0));
  for (const Side side : {kValues, kKeys}) {
    const TensorLayout& tensor = work.layout[side];
    const int runTokens = runTokensOf(tensor, size);
    const auto [begin, end] = slotsOf(side);
    const I32 firstRun = begin / runTokens;
    const I32 runs = select(begin < end, divideUp(end, runTokens) - firstRun, I32(0));
    loop(turn, runs, workers, [&](I32 run) {
      const I32 first = (firstRun + run) * runTokens;
      const I64 page = source.page(first / work.layout.tokens);
      when(isNonZero(page), [&] {
        writeSlots(work, source, side, page, {max(first, begin), min(first + runTokens, end)},
                   scratch, size);
      });
    });
    turn = (turn + workers - runs % workers) % workers;
  }
}

void flush(const Step& step, Address scratch, FlushSize size) {
  flushSlots(step, step, scratch, size, [&](Side side) -> Slots {
    if (step.layer.exactFirst > 0) keepFirstRows(step, side);
    return {step.header.flushed[side], step.newFlushed(side)};
  });
}

void rewritePage(const Step& step, Address page, Address origins, const BlockScratch& scratch) {
  const Team& team = step.team;
  int dealt = 0;
  for (const Side side : {kValues, kKeys}) {
    const TensorLayout& tensor = step.layout[side];
    const int runTokens = runTokensOf(tensor, FlushSize::Few);
    // Quantizing again is most of a repack's work, and a page has too few runs for all the warps.
    if (tensor.groupChannels == 1) {
      const Team whole = team.asOneWarp();
      syncBlock();
      writeSlots({step.layer, step.layout, step.arguments, whole}, step, side, page,
                 {0, step.layout.tokens}, scratch.first, FlushSize::Few, origins);
      continue;
    }
    const I32 turn = (team.warp + (team.warps - dealt % team.warps)) % team.warps;
    loop(turn * runTokens, step.layout.tokens, team.warps * runTokens, [&](I32 first) {
      writeSlots(step, step, side, page, {first, first + runTokens}, scratch.of(team.warp),
                 FlushSize::Few, origins);
    });
    dealt += step.layout.tokens / runTokens;
  }
}

}  // namespace kvx::ir

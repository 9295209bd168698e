#include "codegen/kernels/store/flush.h"

#include <numeric>

namespace kvx::ir {
namespace {

// A run is the fewest tokens that make whole groups and whole words, so one warp can write it
// alone.
int runTokensOf(const TensorLayout& tensor) {
  return std::lcm(tensor.stripTokens, tensor.groupTokens);
}

}  // namespace

void flush(const Step& step, Address scratch, FlushSize size) {
  const Team& team = step.team;
  const I32 workers = step.item.flushParts * team.warps;
  // Runs are dealt out in turn, starting from the last warp, which has the fewest pages to attend
  // to.
  I32 turn = step.item.flushPart * team.warps + (team.warps - 1 - team.warp);
  for (const Side side : {kValues, kKeys}) {
    const TensorLayout& tensor = step.layout[side];
    const int runTokens = runTokensOf(tensor);
    const I32 begin = step.header.flushed[side];
    const I32 end = step.newFlushed(side);
    const I32 firstRun = begin / runTokens;
    const I32 runs = select(begin < end, divideUp(end, runTokens) - firstRun, I32(0));
    loop(turn, runs, workers, [&](I32 run) {
      const I32 first = (firstRun + run) * runTokens;
      const I64 page = step.page(first / step.layout.tokens);
      when(isNonZero(page), [&] {
        writeSlots(step, step, side, page, {max(first, begin), min(first + runTokens, end)},
                   scratch, size);
      });
    });
    turn = (turn + workers - runs % workers) % workers;
  }
}

void rewritePage(const Step& step, Address page, Address origins, Address scratch) {
  const Team& team = step.team;
  int dealt = 0;
  for (const Side side : {kValues, kKeys}) {
    const int runTokens = runTokensOf(step.layout[side]);
    const I32 turn = (team.warp + (team.warps - dealt % team.warps)) % team.warps;
    loop(turn * runTokens, step.layout.tokens, team.warps * runTokens, [&](I32 first) {
      writeSlots(step, step, side, page, {first, first + runTokens}, scratch, FlushSize::Few,
                 origins);
    });
    dealt += step.layout.tokens / runTokens;
  }
}

}  // namespace kvx::ir

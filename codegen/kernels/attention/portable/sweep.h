// Where the coded tokens of one sweep lie, and what has been loaded of them already.
#pragma once

#include "codegen/kernels/attention/bare_levels.h"
#include "codegen/kernels/attention/portable/numbers.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

// Whether a side is multiplied as bare codes. Its scales and its centre are then applied to the
// dots, or to the weights.
inline bool isBare(const Pass& pass, Side side, int sweepTokens) {
  return !pass.layer.isLatent && hasBareLevels(pass.layout[side], sweepTokens);
}

struct Sweep {
  // `corner` counts from the sweep's start.
  [[nodiscard]] CodedPage from(Side side, const Cell<I32>& corner) const {
    return {page,
            Address::shared(shared.levelTables[side]),
            {firstToken + corner.token, corner.channel},
            fetched[side],
            fetched[side].empty() ? 0 : tokens};
  }
  [[nodiscard]] Numbers numbers(const Pass& pass, Side side, const Cell<I32>& corner) const {
    return isBare(pass, side, tokens) ? codedParts(pass, side, from(side, corner), Part::Code)
                                      : codedNumbers(pass, side, from(side, corner));
  }

  const SharedLayout& shared;
  int tokens;
  Address page;
  I32 firstToken;
  std::array<Words, 2> fetched = {};  // by side
  Words fetchedMean = {};
};

}  // namespace kvx::ir

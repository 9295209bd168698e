#include "codegen/kernels/attention/decoded/scaled_logits.h"

#include <cmath>

#include "codegen/kernels/attention/tensor_cores/gain.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// The most that a logit's standard error may be, in nats, were every code at its largest. Rotated
// keys reach at most half of that, and bf16's error bound is over six times as much.
constexpr float kHarmlessError = 3e-3F;

}  // namespace

LogitScales::LogitScales(const Pass& pass, llvm::ArrayRef<QueryFragments> queries, bool mayDropTerm,
                         Address first, int tokens, I32 gain)
    : decoding_(pass.layout.keys, pass.layer.dtype), isWhole_(!minifloatOf(pass.layer.keys)) {
  const Address mine = first + Quad(pass.team).t * 8;
  for (int token = 0; token < tokens; token += kTile) {
    llvm::append_range(scales_, loadWords(mine + 2 * token, 2));
  }
  for (const QueryFragments& tile : queries) {
    summaries_.insert(summaries_.end(), {tile.summary(0), tile.summary(1)});
  }
  if (!mayDropTerm) return;

  // Rounding errors are unrelated to the keys, so their products add up as noise does.
  F32 noise = 0.0F;
  for (const auto& summary : summaries_) noise = max(noise, summary.secondNorm * summary.factor);
  const F32 largestKey = *largestMagnitude(pass.team.target, {{FloatType::F16, scales_}}) *
                         powerOfTwo(decoding_.reach - decoding_.levelExponent - gain);
  needsSecondTerm_ = anyLane(noise * largestKey * abs(pass.constants.scale) > kHarmlessError);
}

F32 LogitScales::apply(F32 product, int query, int token) const {
  constexpr int kSubnormalExponent = 24;
  const int tokenHalf = token / 2 % 2;
  if (isWhole_) {
    const std::array<F32, 2>& sums = summaries_[query].sums;
    const F32 sum = sums[0] + select(needsSecondTerm_, sums[1], F32(0.0F));
    product = fma(product, std::ldexp(1.0F, kSubnormalExponent - decoding_.codeShift(tokenHalf)),
                  sum * -decoding_.centre);
  }
  return product * unpack(FloatType::F16, scales_[token / 4 * 2 + token % 2], tokenHalf);
}

}  // namespace kvx::ir

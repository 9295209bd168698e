#include "codegen/kernels/attention/decoded/scaled_logits.h"

#include <cmath>

#include "codegen/kernels/attention/tensor_cores/gain.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// The most that a logit's standard error may be, in nats, were every code at its largest. Rotated
// keys reach at most half of that, and bf16's error bound is over six times as much.
constexpr float kHarmlessError = 3e-3F;

// The largest magnitude in the lane's share of an array of fp16.
F32 largestAt(const Pass& pass, Address first, int bytes) {
  Words words;
  for (int done = 0; done < bytes; done += 4 * kLanes) {
    const I32 byte = pass.team.lane * 4 + done;
    words.push_back(loadWord(first + (done + 4 * kLanes <= bytes ? byte : min(byte, bytes - 4))));
  }
  return *largestMagnitude(pass.team.target, {{FloatType::F16, words}});
}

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
  for (const auto& summary : summaries_) noise_ = max(noise_, summary.secondNorm);
  noise_ = noise_ * powerOfTwo(0 - gain) * abs(pass.constants.scale);
  const F32 largestKey = largestAt(pass, first, 2 * tokens) *
                         std::ldexp(1.0F, decoding_.reach - decoding_.levelExponent);
  needsSecondTerm_ = anyLane(noise_ * largestKey > kHarmlessError);
}

// Unlike a key, a rotated constant is at its largest in every channel, so the limit is halved.
Bool LogitScales::meansNeedSecondTerm(const Pass& pass, Address prepared) const {
  const TensorLayout& keys = pass.layout.keys;
  const TensorLayout means = keys.means();
  const F32 largest = largestAt(pass, prepared + (means.scalesByte - keys.scalesByte),
                                means.offsetsByte - means.scalesByte);
  return anyLane(noise_ * largest > kHarmlessError / 2);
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

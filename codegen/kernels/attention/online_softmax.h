// One query's online softmax: the running maximum of its logits, and the sum of their weights
// relative to that maximum. Logits are in log2 units, so a weight is a power of two.
#pragma once

#include <limits>

#include "codegen/kernels/work.h"

namespace kvx::ir {

// A finite stand-in for the maximum of no logits.
inline constexpr float kNoLogit = -3e38F;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.44269504F;
// A running maximum is raised only for a logit this far above it, which soon makes that rare.
inline constexpr int kMaximumSlack = 4;

// fp16 has little range. Numbers get a gain, a power of two that leaves them no greater exponent
// than this.
inline constexpr int kTopExponent = 13;
// A query's gain is for a peak of at least this, so that it is finite for a query of zeros.
inline constexpr float kLeastPeak = 0x1p-100F;

// The factor from a dot product to what `capped` takes.
inline F32 logitFactor(const Work& work) {
  const F32 factor = work.constants.scale * kLog2E;
  return work.layer.softcap > 0 ? factor * 2.0F / work.constants.softcap : factor;
}

// The logit, after any soft cap. That cap's tanh x is 1 - 2 / (1 + e^2x).
inline F32 capped(const Work& work, F32 scaled) {
  if (work.layer.softcap == 0) return scaled;
  return (1.0F - 2.0F / (1.0F + exp2(min(scaled, 100.0F)))) * (work.constants.softcap * kLog2E);
}

// The weight of a logit that lies `distance` above the one whose weight is 1. The distance may be
// kMasked, whose power not every target defines.
inline F32 weightAt(const Target& target, F32 distance) {
  return exp2(target.hasIeeeArithmetic ? distance : max(distance, kNoLogit));
}

// The caller keeps the weighted sum of values in whatever form suits it, and multiplies that by the
// factors that are returned here.
class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(const Target& target) : target_(&target) {}

  [[nodiscard]] F32 weight(F32 logit) const { return weightAt(*target_, logit - maximum); }
  // The same, times 2^gain.
  [[nodiscard]] F32 weight(F32 logit, I32 gain) const {
    return weightAt(*target_, logit - maximum + toFloat(gain));
  }

  // `to` is no less than the maximum so far. Returns the factor that the sum was multiplied by.
  F32 raiseMaximum(F32 to) {
    const F32 factor = weightAt(*target_, maximum - to);
    maximum = to;
    sum = sum * factor;
    return factor;
  }

  // Adds the query head's sink logit, which has no value. Returns as raiseMaximum does.
  F32 addSink(const KernelContext& context, I32 head) {
    const F32 sink = loadFloat(Address(context.arguments.sinks).at(head, 4)) * kLog2E;
    const F32 factor = raiseMaximum(max(maximum, sink));
    sum = sum + weight(sink);
    return factor;
  }

  [[nodiscard]] F32 logSumExp() const { return maximum + log2(sum); }

  Var<F32> maximum = kNoLogit;
  Var<F32> sum = 0.0F;

 private:
  const Target* target_;
};

}  // namespace kvx::ir

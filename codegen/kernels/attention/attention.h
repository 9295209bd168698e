// One warp's running softmax over the tokens that it is given, for one query tile. It has a form
// for tensor cores, and a portable one.
#pragma once

#include <limits>
#include <memory>

#include "codegen/kernels/attention/queries.h"
#include "codegen/kernels/shared_layout.h"
#include "codegen/kernels/source/page_pipeline.h"

namespace kvx::ir {

// A finite stand-in for the top logit of no tokens.
inline constexpr float kNoLogit = -3e38F;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.44269504F;

// The slots in [begin, end) of the unitTokens() from `first`, all with keys of one kind.
struct Unit {
  I32 first, begin, end;
  Bool codedKeys;
};

class Attention {
 public:
  virtual ~Attention() = default;

  // Divides the tokens of a page.
  [[nodiscard]] virtual int unitTokens() const = 0;

  // Tokens with exact values come first, since sums of codes are kept in other units.
  virtual void attendUnit(const Unit& unit) = 0;
  virtual void switchToCodedValues() = 0;
  // Full pages, of which every query sees every live token. `step` is read afresh.
  virtual void attendPages(PagePipeline& pipeline, const Step& step, const PageRange& range) = 0;

  // A row for each query: the weighted sum of values as they are stored, left unsorted if they are
  // rotated; then the top logit in log2 units, and the sum of the weights.
  virtual void writePartial(const Rows& partial) = 0;
};

std::unique_ptr<Attention> attendOnTensorCores(const Step& step, const Queries& queries,
                                               const SharedPlan& shared);
// `packed` says that the device widens pairs of fp16, subnormals too.
std::unique_ptr<Attention> attendPortably(const Step& step, const Queries& queries,
                                          const SharedPlan& shared, bool packed);

// The factor from a dot product to what `capped` takes.
inline F32 logitFactor(const StepContext& step) {
  const F32 factor = step.arguments.scale * kLog2E;
  return step.layer.softcap > 0 ? factor * 2.0F / step.arguments.softcap : factor;
}

// A logit in log2 units. The soft cap's tanh x is 1 - 2 / (1 + e^2x).
inline F32 capped(const StepContext& step, F32 scaled) {
  if (step.layer.softcap == 0) return scaled;
  return (1.0F - 2.0F / (1.0F + exp2(min(scaled, 100.0F)))) * (step.arguments.softcap * kLog2E);
}

}  // namespace kvx::ir

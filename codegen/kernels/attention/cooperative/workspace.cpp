#include "codegen/kernels/attention/cooperative/workspace.h"

#include <numeric>

#include "codegen/kernels/attention/bare_levels.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx {
namespace {

// Rows an odd multiple of this apart lie in different banks.
constexpr int kSkew = 16;

}  // namespace

CooperativeWorkspace::CooperativeWorkspace(const LayerSpec& layer, const Target& target,
                                           const Schedule& schedule)
    : queryTerms(layer.keys.rotation ? 2 : 1),
      lanesThatShare(target.shufflesInWarp()
                         ? std::min(schedule.warps * kLanes / schedule.queries, kLanes)
                         : 1) {
  constexpr int kOtherBytes = 384;  // for the records
  constexpr int kEnoughNumbers = 64 * 128;
  const PageLayout layout(layer);
  // NVIDIA's driver gives all the thread blocks of a unit this much.
  constexpr int kBytesOfUnit = 48 << 10;
  int room = std::min(target.sharedPerBlock, kBytesOfUnit / schedule.blocks) - kOtherBytes;
  for (const Side side : {kKeys, kValues}) {
    const TensorLayout& tensor = layout[side];
    keepsScalesApart[side] = hasBareLevels(tensor, layout.stripTokens);
    // A value's rounding error repeats with its level, which fp16's error bound cannot afford.
    const bool mustBeExact = side == kKeys || layer.dtype == FloatType::F16;
    terms[side] = tensor.spec->format && !keepsScalesApart[side] && mustBeExact ? 2 : 1;
    columns[side] = roundUp(schedule.queries * (side == kKeys ? queryTerms : 1),
                            static_cast<int>(target.opaqueMatrix.value().columns));
    room -= ir::tableBytes(*tensor.spec);
  }

  const int run =
      keepsScalesApart[kKeys] ? std::gcd(layout.tokens, layer.keys.meanTokens) : layout.tokens;
  const int most = std::min(std::clamp(kEnoughNumbers / layout.keys.paddedDim, 64, 128),
                            schedule.warps * layout.stripTokens);
  for (tokens = std::max(most / layout.stripTokens, 1) * layout.stripTokens;;
       tokens -= layout.stripTokens) {
    place(layout, schedule);
    if (tokens == layout.stripTokens || (run % tokens == 0 && bytes <= room)) return;
  }
}

void CooperativeWorkspace::place(const PageLayout& layout, const Schedule& schedule) {
  stride = {2 * layout.keys.paddedDim + kSkew, 2 * tokens + kSkew};
  termBytes = {tokens * stride[kKeys], layout.values.paddedDim * stride[kValues]};
  weights = std::max(terms[kKeys] * termBytes[kKeys], terms[kValues] * termBytes[kValues]);
  // Columns that no query has are read from whatever follows, and their sums are never used.
  logits = weights + schedule.queries * stride[kValues];
  logitStride = 4 * tokens + kSkew;
  // On their way in or out, the queries and the output take the place of all those.
  shares = std::max({logits + columns[kKeys] * logitStride,
                     schedule.queries * queryStride(layout.keys) * 4,
                     columns[kKeys] * stride[kKeys], partialBytes(layout, columns[kValues])});
  shareBytes = roundUp(schedule.warps * kLanes / lanesThatShare * 4, 16);
  flags = shares + kShareArrays * shareBytes;
  bytes = flags + 16;
}

}  // namespace kvx

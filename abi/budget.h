// Turns a budget as it is asked for into counts of tokens. Header-only, so that `kvx-gen --plan`
// counts as the runtime does.
#pragma once

#include <algorithm>
#include <cstdint>

#include "abi/kernel_abi.h"

namespace kvx {

inline constexpr std::uint32_t kLargestBudget = 1 << 30;
// Ratios never cut a prompt this short: that would save next to nothing, and lose what was said.
inline constexpr std::uint32_t kSmallestRatioBudget = 128;

// This reads only the policy's `when`, `pyramid` and `sure_share`. `prompt` counts the tokens of
// all the sequence's prompts, and `layer` is one of the library's `layers`. The result has no
// `votes`, which depend on the cache's heads.
inline kvx_abi_budget resolveBudget(const kvx_abi_policy& policy,
                                    const kvx_abi_budget_request& request, std::uint32_t prompt,
                                    std::uint32_t layer, std::uint32_t layers) {
  const auto whole = [](double tokens) {
    return static_cast<std::uint32_t>(std::clamp<double>(tokens, 0, kLargestBudget));
  };
  const bool heavyIsRatio = request.heavy_tokens < 0;
  const bool recentIsRatio = request.recent_tokens < 0;
  const bool hasRatio = heavyIsRatio || recentIsRatio;
  const bool always = policy.when == KVX_ABI_ALWAYS;
  double share = heavyIsRatio ? request.heavy_ratio * prompt : request.heavy_tokens;
  std::uint32_t recent = recentIsRatio ? std::max(whole(request.recent_ratio * prompt), 1U)
                                       : whole(request.recent_tokens);
  const std::uint32_t pinned = whole(request.pin_first);

  const auto raiseToSmallest = [&] {
    const std::uint32_t asked = pinned + recent + whole(share);
    if (!hasRatio || asked >= kSmallestRatioBudget) return;
    const std::uint32_t shortfall = kSmallestRatioBudget - asked;
    const double recentRatio = recentIsRatio ? request.recent_ratio : 0;
    const double ratios = recentRatio + (heavyIsRatio ? request.heavy_ratio : 0);
    const std::uint32_t toRecent = ratios > 0 ? whole(shortfall * (recentRatio / ratios)) : 0;
    recent += toRecent;
    share = whole(share) + (shortfall - toRecent);
  };
  raiseToSmallest();
  if (policy.pyramid > 0 && layers > 1) {
    const double first = 2 * share - share / policy.pyramid;
    share = first - (2 * share - 2 * share / policy.pyramid) * layer / (layers - 1);
    if (always) raiseToSmallest();
  }
  const std::uint32_t heavy = whole(share);
  if (hasRatio && pinned + recent + heavy == 0) recent = 1;
  // Neither a pyramid's narrow end nor the tokens decoded between prompts may cause a cut.
  const bool sparesAll = hasRatio && !always && prompt <= kSmallestRatioBudget;
  const std::uint32_t total = whole(pinned + recent + heavy);
  return {.total = total,
          .pin_first = pinned,
          .recent = recent,
          .slack = std::min(request.slack, kLargestBudget - total),
          .min_length = sparesAll ? kLargestBudget : whole(request.min_length),
          .sure = whole(heavy * policy.sure_share),
          .threshold = request.threshold};
}

}  // namespace kvx

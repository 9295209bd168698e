// Budgets: at their edges, changed at run time, and as a bound on memory.
#include <gmock/gmock.h>

#include <iostream>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

TEST(Budgets, ShippedOnesAreAsDefined) {
  for (const auto& [name, policy] : reference::policies()) {
    kvx_budget got{.struct_size = sizeof got};
    must(kvx_library_get_budget(libraryFor(smallEvicting(name)).get(), &got));
    const Budget shipped = {got.heavy_ratio, got.recent_ratio, static_cast<int>(got.heavy_tokens),
                            static_cast<int>(got.recent_tokens), static_cast<int>(got.pin_first)};
    EXPECT_EQ(quotaOf(policy, shipped, 10000, 0, 1), quotaOf(policy, policy.budget, 10000, 0, 1))
        << name;
    EXPECT_EQ(got.slack, policy.budget.slack) << name;
    EXPECT_EQ(got.min_length, policy.budget.minLength) << name;
  }
}

struct Edge {
  const char* name;
  Budget budget;
  int prompt;
  int keptOnce, keptAlways;  // after the prompt, by a policy of each kind
};

TEST(Budgets, AtTheirEdgesInOneBatch) {
  const Edge edges[] = {
      {"no heavy", inTokens(0, 40), 100, 40, 40},
      {"no recent", inTokens(40, 0), 100, 40, 40},
      {"only pinned", inTokens(0, 0, 3), 70, 3, 3},
      {"one token", inTokens(1, 0), 70, 1, 1},
      {"the whole prompt", inTokens(50, 20), 70, 70, 70},
      {"larger than the prompt", inTokens(1 << 30, 1 << 30, 500), 70, 70, 70},
      {"a prompt of one token", {}, 1, 1, 1},
      {"ratios of a short prompt", {.heavyRatio = 0.1, .recentRatio = 0}, 150, 128, 128},
      {"whole ratios", {.heavyRatio = 1, .recentRatio = 1}, 70, 70, 70},
      {"within the slack", inTokens(30, 30, 0, 10), 70, 60, 70},
      {"below min_length", {.heavyTokens = 5, .recentTokens = 5, .minLength = 71}, 70, 70, 70},
  };
  for (const std::string policy : {"minikv", "h2o"}) {
    CheckedCache cache(smallEvicting(policy), {.kv_heads = 1});
    Batch prompts, decode;
    for (const Edge& edge : edges) {
      Sequence& sequence = cache.create();
      cache.setBudget(sequence, edge.budget);
      prompts.push_back({sequence, edge.prompt});
      decode.push_back({sequence, 1});
    }
    cache.append(prompts);
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      EXPECT_EQ(cache.read(prompts[i].sequence)[0][0].count(),
                policy == "h2o" ? edges[i].keptAlways : edges[i].keptOnce)
          << policy << ", " << edges[i].name;
    }
    cache.step(decode);
    cache.step(decode);
  }
}

TEST(Budgets, BadOnesAreRefusedByNameAndChangeNothing) {
  CheckedCache cache(smallEvicting("minikv"), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  const auto refuse = [&](kvx_budget budget, const char* name) {
    budget.struct_size = sizeof budget;
    EXPECT_EQ(kvx_sequence_set_budget(sequence.handle, &budget), KVX_INVALID_ARGUMENT) << name;
    EXPECT_THAT(kvx_last_error(), testing::HasSubstr(name));
  };
  refuse({.heavy_ratio = 1.5, .heavy_tokens = -1}, "heavy_ratio");
  refuse({.heavy_ratio = NAN, .heavy_tokens = -1}, "heavy_ratio");
  refuse({.recent_ratio = -0.1, .recent_tokens = -1}, "recent_ratio");
  refuse({}, "pin_first");
  cache.append({{sequence, 280}});
  EXPECT_EQ(cache.read(sequence)[0][0].count(), 140);
}

TEST(Budgets, ALongPromptNeverHoldsAllOfItsPages) {
  // The whole prompt would take 256 bytes a token.
  const int prompt = sized(2000, 30000);
  CheckedCache cache(evicting(preset("f16", kSmallModel), "snapkv"),
                     {.kv_heads = 1, .max_bytes = 128 << 10});
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(100, 32));
  cache.append({{sequence, prompt}});
  cache.step({{sequence, 1}});
}

// The most pages that are held in each tenth of a long generation.
std::vector<std::uint64_t> peakPages(const Spec& spec, int budget, int tokensInAStep, int steps) {
  const int stepsInAPlan = std::min(50, steps / 20);
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(budget / 2, budget / 2));
  cache.stepUnchecked({{sequence, 16}});
  std::vector<std::uint64_t> peaks(10);
  for (int step = 0; step < steps; step += stepsInAPlan) {
    cache.stepUnchecked({{sequence, tokensInAStep}}, stepsInAPlan);
    std::uint64_t& peak = peaks[step * peaks.size() / steps];
    peak = std::max(peak, cache.stats().pages);
  }
  return peaks;
}

constexpr int kPageTokens = 64;

TEST(PagesHeld, StayNearWhatTheSurvivorsNeed) {
  // Holes stay within three pages; a plan reserves a page to spare, and its own tokens.
  constexpr int kBudget = 256, kSpare = 4;
  EXPECT_THAT(peakPages(smallEvicting("h2o"), kBudget, 16, 100),
              testing::Each(testing::Le(kBudget / kPageTokens * 3 / 2 + kSpare)));
}

TEST(PagesHeld, DoNotGrowOver100000Steps) {
  if (environment.onCpu) GTEST_SKIP() << "so many steps need a GPU";
  constexpr int kBudget = 4096;
  const auto peaks = peakPages(evicting(preset("kivi", kSmallModel), "h2o"), kBudget, 1, 100000);
  std::cout << "peaks of pages held: " << testing::PrintToString(peaks) << '\n';
  EXPECT_NEAR(peaks.back(), peaks[1], 0.05 * peaks[1]);
  EXPECT_THAT(peaks, testing::Each(testing::Le(kBudget / kPageTokens * 3 / 2)));
}

}  // namespace
}  // namespace kvx::conformance

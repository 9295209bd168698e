// Policies at work: each shipped one, on every kind of layout, and beside forks, drops and windows.
#include <gmock/gmock.h>

#include <format>
#include <numeric>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"
#include "tests/reference/random.h"

namespace kvx::conformance {
namespace {

using reference::Scope;

// A prompt in one step under the spec's own budget, one in chunks, and one of a single token. Then
// decode, drafts, a smaller budget, which leaves pages sparse enough to be repacked, and more
// prompts.
void exercisePolicy(const Spec& spec, const kvx_cache_options& options = {}) {
  CheckedCache cache(spec, options);
  Sequence &whole = cache.create(), &chunked = cache.create(), &brief = cache.create();
  const int prompt = sized(330, 900);
  cache.setPromptLength(chunked, prompt);
  cache.setBudget(chunked, inTokens(sized(230, 600), 40, 3, 2));
  cache.append({{chunked, prompt - 41}});
  cache.step({{whole, sized(45, 450)}, {chunked, 23}, {brief, 1}});
  cache.append({{chunked, 18}});
  cache.setBudget(whole, inTokens(20, 0));
  cache.step({{whole, 1}, {chunked, 1}, {brief, 1}}, {.withHints = false});
  cache.step({{chunked, 4}, {whole, 3}});
  cache.setBudget(chunked, inTokens(70, 9, 3));
  for (int step = 0; step < std::max(3, spec.policy->every); ++step) cache.step({{chunked, 1}});
  cache.append({{chunked, 70}, {whole, 40}});
  cache.step({{chunked, 1}, {whole, 1}});
  cache.readAll();
}

Spec changed(Spec spec, const std::function<void(Spec&)>& change) {
  spec.preset.clear();
  change(spec);
  return spec;
}

std::vector<Named<Spec>> shippedPolicies() {
  std::vector<Named<Spec>> specs = underEachPolicy();
  for (const std::string name : {"minikv", "kvcachex"}) {
    specs.push_back({name + "_preset", evicting(preset(name, kSmallModel), name)});
  }
  return specs;
}

std::vector<Named<Spec>> evictedLayouts() {
  std::vector<Named<Spec>> specs;
  for (const char* name : {"f16", "kvx", "kivi", "kvcachex", "q5_1", "exl2-q4", "fp8"}) {
    specs.push_back({name, evicting(preset(name, kSmallModel), "h2o")});
  }
  const auto add = [&](const char* name, const char* policy, void (*change)(Spec&)) {
    specs.push_back({name, changed(smallEvicting(policy), change)});
  };
  add("transposed", "h2o", [](Spec& s) { std::swap(s.layers[0].keys, s.layers[0].values); });
  add("bf16_dim100_cap_sinks", "h2o", [](Spec& s) {
    s.model = {.qHeads = 5, .kvHeads = 1, .keyDim = 100, .type = Type::BF16, .sinks = true};
    s.layers[0].softcap = 2;
  });
  add("strided_rotation_of_48_channels", "h2o", [](Spec& s) {
    s.model.keyDim = 48;
    s.layers[0].keys.rotation = {16, 3};
  });
  add("window", "h2o", [](Spec& s) { s.layers[0].window = 300; });
  add("window_behind_padding", "h2o", [](Spec& s) {
    s.layers[0] = preset("q4_0").layers[0];
    s.layers[0].window = 260;
  });
  add("window_past_exact_first_tokens", "h2o", [](Spec& s) {
    s.layers[0].keys.exactFirst = 70;
    s.layers[0].window = 120;
  });
  add("window_after_the_prompt", "snapkv", [](Spec& s) { s.layers[0].window = 300; });
  add("one_set_for_unlike_layers", "kvcachex", [](Spec& s) {
    s.layers.push_back(preset("q4_0").layers[0]);
    s.layers[1].window = 100;
  });
  add("one_set_after_each_prompt", "knorm", [](Spec& s) {
    s.policy->scope = Scope::OneSet;
    s.layers.push_back(Layer(s.layers[0]));
    s.layers[1].window = 40;
  });
  add("simulated_with_groups_of_rows", "h2o", [](Spec& s) {
    s.policy->simulates = true;
    s.layers[0].keys = preset("kvcachex").layers[0].keys;
  });
  add("simulated", "h2o", [](Spec& s) { s.policy->simulates = true; });
  add("shared_budget_at_every_step", "h2o", [](Spec& s) { s.policy->scope = Scope::SharedBudget; });
  return specs;
}

// Each preset and each policy at least once, paired at random by --first-seed.
std::vector<Named<Spec>> pairs() {
  reference::Random random(environment.firstSeed);
  const auto shuffledNames = [&](const auto& shipped) {
    std::vector<std::string> names;
    for (const auto& [name, definition] : shipped) {
      names.insert(names.begin() + random.between(0, static_cast<int>(names.size())), name);
    }
    return names;
  };
  const std::vector<std::string> presets = shuffledNames(reference::presets());
  const std::vector<std::string> policies = shuffledNames(reference::policies());
  std::vector<Named<Spec>> specs;
  for (std::size_t i = 0; i < std::max(presets.size(), policies.size()); ++i) {
    const std::string &layout = presets[i % presets.size()],
                      &policy = policies[i % policies.size()];
    specs.push_back({std::format("{}_with_{}", layout, policy),
                     withEnoughLayers(evicting(preset(layout, kSmallModel), policy))});
  }
  return specs;
}

class Eviction : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Eviction, MatchesTheReference) { exercisePolicy(GetParam().value); }

INSTANTIATE_TEST_SUITE_P(Policy, Eviction, testing::ValuesIn(shippedPolicies()), kByName);
INSTANTIATE_TEST_SUITE_P(Layout, Eviction, testing::ValuesIn(evictedLayouts()), kByName);
INSTANTIATE_TEST_SUITE_P(FullPairs, Eviction, testing::ValuesIn(pairs()), kByName);

TEST(Evicting, OnAnyGridAndSplit) {
  exercisePolicy(smallEvicting("h2o"), {.kv_heads = 1, .blocks = 1});
  exercisePolicy(smallEvicting("h2o"), {.kv_heads = 1, .max_drop = KVX_NO_DROP, .splits = 7});
}

TEST(Evicting, APyramidCountsTheModelsLayersAndNotTheCaches) {
  exercisePolicy(withEnoughLayers(smallEvicting("pyramidkv")), {.first_layer = 1});
}

TEST(Evicting, PositionsStayTrue) {
  CheckedCache cache(smallEvicting("streaming"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(0, 124, 4));
  cache.append({{sequence, 300}});
  std::vector<int> positions(128);
  std::iota(positions.begin(), positions.begin() + 4, 0);
  std::iota(positions.begin() + 4, positions.end(), 176);
  EXPECT_EQ(cache.read(sequence)[0][1].positions, positions);
  cache.step({{sequence, 1}});
  EXPECT_EQ(cache.read(sequence)[0][1].positions.back(), 300);
}

TEST(Evicting, GroupedQueriesKeepTheirSaving) {
  CheckedCache cache(evicting(preset("f16", {.qHeads = 32, .kvHeads = 8, .keyDim = 64}), "snapkv"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(224, 32));
  cache.append({{sequence, sized(500, 4000)}});
  const auto& heads = cache.read(sequence)[0];
  ASSERT_EQ(heads.size(), 8U);
  for (const reference::Tokens& head : heads) EXPECT_EQ(head.count(), 256);
  EXPECT_NE(heads[0].positions, heads[1].positions);
  constexpr int kTokenBytes = 2 * 64 * 2, kSpareTokens = 64;
  EXPECT_LE(cache.stats().page_bytes, 8 * (256 + kSpareTokens) * kTokenBytes);
}

TEST(Evicting, InAChildLeavesTheParentAsItWas) {
  for (const Spec& spec : {smallEvicting("h2o"), evicting(preset("f16", kSmallModel), "h2o")}) {
    CheckedCache cache(spec);
    Sequence& parent = cache.create();
    cache.setBudget(parent, inTokens(200, 50));
    cache.append({{parent, 150}});
    const Contents before = cache.read(parent);
    Sequence& child = cache.fork(parent);
    cache.append({{child, 120}});
    cache.setBudget(child, inTokens(10, 10));
    cache.step({{child, 1}});
    cache.step({{child, 1}});
    cache.readAll();
    EXPECT_TRUE(cache.read(parent) == before);
    cache.release(child);
    cache.step({{parent, 1}});
  }
}

TEST(Evicting, BeamsShareThePromptsSurvivors) {
  CheckedCache cache(smallEvicting("snapkv"));
  Sequence& parent = cache.create();
  cache.append({{parent, 600}});
  cache.step({{parent, 1}});
  const std::uint64_t alone = cache.stats().pages;
  Sequence& child = cache.fork(parent);
  EXPECT_LT(cache.stats().pages, 2 * alone);
  cache.append({{child, 100}, {parent, 70}});
  cache.release(parent);
  cache.step({{child, 1}});
}

TEST(Evicting, AForkWithinThePromptEndsItOnItsOwn) {
  CheckedCache cache(smallEvicting("minikv"));
  Sequence& parent = cache.create();
  cache.setPromptLength(parent, 260);
  cache.append({{parent, 230}});
  Sequence& child = cache.fork(parent);
  cache.append({{child, 30}});
  cache.readAll();
  cache.step({{child, 1}, {parent, 30}});
}

TEST(Evicting, DraftsAfterADeclaredPromptCanBeDropped) {
  CheckedCache cache(smallEvicting("snapkv"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(62, 32));
  cache.setPromptLength(sequence, 200);
  cache.append({{sequence, 200}});
  cache.step({{sequence, 5}});
  cache.drop(sequence, 4);
  cache.step({{sequence, 5}});
  cache.drop(sequence, 6);
  EXPECT_EQ(cache.tryDrop(sequence, 1), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), testing::HasSubstr("snapkv"));
  cache.step({{sequence, 1}});
}

TEST(Evicting, ADropIsRefusedWhereThePolicyHasActed) {
  CheckedCache streaming(smallEvicting("streaming"));
  Sequence& sequence = streaming.create();
  streaming.setBudget(sequence, inTokens(0, 90, 4, 10));
  streaming.append({{sequence, 80}});
  streaming.step({{sequence, 10}});
  streaming.drop(sequence, 7);
  streaming.step({{sequence, 30}});
  EXPECT_EQ(streaming.tryDrop(sequence, 1), KVX_INVALID_ARGUMENT) << "that step evicted";
  streaming.step({{sequence, 1}});

  CheckedCache h2o(smallEvicting("h2o"));
  Sequence& scored = h2o.create();
  h2o.step({{scored, 5}});
  h2o.step({{scored, 1}});
  EXPECT_EQ(h2o.tryDrop(scored, 1), KVX_INVALID_ARGUMENT) << "its attention has been added up";
  h2o.step({{scored, 1}});
}

TEST(Evicting, ADropIsRefusedOnceQueriesAreCounted) {
  Spec spec = shortKivi(kSmallModel);
  spec.policy = {
      .name = "seen",
      .definition = "kvx.policy @seen {\n  %n = kvx.signal queries\n  kvx.yield %n\n}\n",
      .reads = {reference::Signal::Queries},
      .priority = [](const reference::Signals& signals) { return signals.begin()->second; },
      .always = true};
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.step({{sequence, 5}});
  cache.step({{sequence, 3}});
  EXPECT_EQ(cache.tryDrop(sequence, 2), KVX_INVALID_ARGUMENT);
  cache.step({{sequence, 1}});
}

TEST(Evicting, AStepMustEndWhereThePromptDoes) {
  CheckedCache cache(smallEvicting("snapkv"));
  Sequence& sequence = cache.create();
  cache.setPromptLength(sequence, 100);
  cache.append({{sequence, 90}});
  EXPECT_EQ(cache.plan({{sequence, 11}}), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), testing::HasSubstr("prompt"));
  for (int step = 0; step < 11; ++step) cache.step({{sequence, 1}});
}

struct History {
  std::vector<Output> outputs;
  Contents held;
  std::vector<float> scores;
  std::uint64_t pages;
};

History historyOf(const Spec& spec, const kvx_cache_options& options = {}) {
  CheckedCache cache(spec, options);
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(sized(250, 900), 20));
  cache.append({{sequence, sized(300, 1200)}});
  cache.setBudget(sequence, inTokens(50, 10));
  History history;
  for (const int tokens : {1, 3, 1}) history.outputs.push_back(cache.step({{sequence, tokens}}));
  history.held = cache.read(sequence);
  history.scores = sequence.scores;
  history.pages = cache.stats().pages;
  return history;
}

TEST(Evicting, GivesTheSameBitsEveryTime) {
  for (const char* policy : {"h2o", "adakv", "kvcachex"}) {
    const History first = historyOf(smallEvicting(policy));
    const History second = historyOf(smallEvicting(policy), {.slab_bytes = 50000});
    EXPECT_TRUE(first.outputs == second.outputs) << policy;
    EXPECT_TRUE(first.held == second.held) << policy;
    EXPECT_TRUE(first.scores == second.scores) << policy;
  }
}

TEST(Evicting, SimulationKeepsTheSameTokensAndFreesNothing) {
  const Spec spec = evicting(preset("f16", kSmallModel), "h2o");
  const History freed = historyOf(spec);
  const History masked = historyOf(changed(spec, [](Spec& s) { s.policy->simulates = true; }));
  EXPECT_TRUE(freed.held == masked.held);
  EXPECT_GT(masked.pages, freed.pages);
}

}  // namespace
}  // namespace kvx::conformance

// The host's side of eviction: budgets, launches, and the pages and ledgers that it must provide.
#include <cmath>
#include <random>

#include "abi/budget.h"
#include "tests/runtime/cache_fixture.h"

namespace kvx::runtime {
namespace {

using std::uint32_t;

constexpr kvx_abi_policy kPromptOnly{.when = KVX_ABI_AFTER_PROMPT};
constexpr kvx_abi_policy kAlways{.when = KVX_ABI_ALWAYS};

TEST(Budget, RatiosAreTruncatedAndKeepTheNewestToken) {
  const kvx_abi_budget budget = resolveBudget(kPromptOnly, {0.2655, 0.1, -1, -1, 4}, 1005, 0, 1);
  EXPECT_EQ(budget.recent, 100);
  EXPECT_EQ(budget.total, 4 + 100 + 266);
  EXPECT_EQ(resolveBudget(kPromptOnly, {0.5, 0, -1, -1}, 1000, 0, 1).recent, 1);
  EXPECT_EQ(resolveBudget({.pyramid = 1024}, {0.5, 0, -1, 0}, 200, 1, 2).recent, 1);
}

TEST(Budget, OnlyRatiosAreRaised) {
  for (const kvx_abi_policy& policy : {kAlways, kPromptOnly}) {
    const kvx_abi_budget raised = resolveBudget(policy, {0.25, 0.25, -1, -1, 1}, 20, 0, 1);
    EXPECT_EQ(raised.total, 128);
    EXPECT_EQ(raised.recent, 63);
    EXPECT_EQ(resolveBudget(policy, {0.25, 0.25, -1, 3}, 20, 0, 1).recent, 3);
    const kvx_abi_budget counted = resolveBudget(policy, {0, 0, 5, 3}, 20, 0, 1);
    EXPECT_EQ(counted.total, 8);
    EXPECT_EQ(counted.min_length, 0);
  }
}

TEST(Budget, APyramidSpreadsAtLeast128AndCutsNoShorterPrompt) {
  const auto budget = [](uint32_t when, uint32_t prompt, uint32_t layer) {
    return resolveBudget({.when = when, .pyramid = 20}, {0.5, 0, -1, 8}, prompt, layer, 3);
  };
  EXPECT_EQ(budget(KVX_ABI_AFTER_PROMPT, 129, 0).total, 8 + 234);
  EXPECT_EQ(budget(KVX_ABI_AFTER_PROMPT, 129, 1).total, 128);
  EXPECT_EQ(budget(KVX_ABI_AFTER_PROMPT, 129, 2).total, 8 + 6);
  EXPECT_GT(budget(KVX_ABI_AFTER_PROMPT, 128, 2).min_length, 128);
  EXPECT_EQ(budget(KVX_ABI_ALWAYS, 44, 2).total, 128);
}

TEST(Budget, APyramidFallsOverTheLayers) {
  const kvx_abi_policy pyramid{.pyramid = 20, .sure_share = 0.2};
  const auto budget = [&](uint32_t layer, uint32_t layers) {
    return resolveBudget(pyramid, {0, 0, 1000, 0}, 1, layer, layers);
  };
  EXPECT_EQ(budget(0, 3).total, 1950);
  EXPECT_EQ(budget(1, 3).total, 1000);
  EXPECT_EQ(budget(2, 3).total, 50);
  EXPECT_EQ(budget(0, 1).total, 1000);
  EXPECT_EQ(budget(0, 1).sure, 200);
}

TEST(Budget, HugeOnesAreClamped) {
  const kvx_abi_budget budget =
      resolveBudget(kAlways, {0, 0, INT32_MAX, INT32_MAX, UINT32_MAX, UINT32_MAX}, 1, 0, 1);
  EXPECT_EQ(budget.total + budget.slack, kLargestBudget);
}

// The libraries' budget is pin_first 4, recent 60 and slack 8.
class Policy : public CacheFixture {
 protected:
  void use(const char* variant, kvx_cache_options options = {}) {
    kvx_cache_release(std::exchange(cache, nullptr));
    ASSERT_TRUE(succeeds(loadLibrary(nullptr, variant)));
    ASSERT_TRUE(succeeds(createCache(options)));
  }

  static kvx_status setBudget(kvx_sequence* sequence, kvx_budget budget) {
    budget.struct_size = sizeof budget;
    return kvx_sequence_set_budget(sequence, &budget);
  }

  void take(kvx_sequence* sequence, uint32_t tokens) {
    ASSERT_TRUE(succeeds(plan({{sequence, tokens}})));
    takeStep();
  }

  // Checks each live token's stamp, and gives the last head's positions.
  std::vector<int> livePositions(kvx_sequence* sequence, uint32_t layer = 0) {
    uint32_t rows = 0;
    EXPECT_TRUE(succeeds(kvx_sequence_get_rows(sequence, layer, &rows)));
    const DLTensor keys = tensor(kF32, {kKvHeads, rows, kDim});
    const DLTensor positions = tensor({kDLInt, 32, 1}, {kKvHeads, rows});
    const kvx_read read{sizeof read, layer, &keys, nullptr, &positions};
    EXPECT_TRUE(succeeds(kvx_sequence_read(sequence, &read, nullptr)));
    EXPECT_TRUE(succeeds(kvx_device_wait(device, nullptr)));
    std::vector<int> live;
    for (uint32_t i = 0; i < kKvHeads * rows && !HasFailure(); ++i) {
      const int position = static_cast<int*>(positions.data)[i];
      if (position < 0) continue;
      EXPECT_EQ(static_cast<uint32_t*>(keys.data)[i * kDim],
                stampOf(tokensOf[sequence].at(position), layer, i / rows, KVX_ABI_KEYS));
      if (i / rows == kKvHeads - 1) live.push_back(position);
    }
    return live;
  }

  std::string launches() {
    driver->waitForAllStreams();
    return std::exchange(driver->trail, "");
  }
};

TEST_F(Policy, ALongPromptNeverHoldsItsPagesAndItsLedgerShrinks) {
  use("always", {.layer_count = 1, .max_bytes = 16 << 10});
  kvx_sequence* sequence = createSequence();
  ASSERT_TRUE(succeeds(plan({{sequence, 4096}})));  // which would take 64 KiB
  const kvx_stats prompt = stats();
  ASSERT_TRUE(succeeds(kvx_cache_step(cache, &stepFor(0, 4096).step, nullptr)));
  ASSERT_TRUE(succeeds(plan({{sequence, 1}})));
  EXPECT_EQ(prompt.ledger_bytes, kKvHeads * 2 * 4096 * 4);
  EXPECT_LT(stats().ledger_bytes, prompt.ledger_bytes / 8);
  EXPECT_LT(stats().step_bytes, 64 * kKvHeads * 2 * kDim * 2);
}

TEST_F(Policy, PagesStayLevelAndTheHostNeverWaits) {
  use("always");
  kvx_sequence* sequence = sequenceOf(100);
  const std::size_t waits = driver->waits;
  std::uint64_t peak = 0;
  for (int step = 0; step < 1000; ++step) {
    ASSERT_TRUE(succeeds(plan({{sequence, 1}})));
    takeStep();
    driver->runOldest(SIZE_MAX);
    if (step > 20) peak = std::max(peak, stats().pages);
  }
  EXPECT_EQ(driver->waits, waits);
  EXPECT_LE(peak, kLayers * kKvHeads * (72 / 16 + 3));
  const std::vector<int> live = livePositions(sequence);
  EXPECT_EQ(live.at(3), 3);
  EXPECT_EQ(live.back(), 1099);
}

TEST_F(Policy, PagesReturnedLateToAnOutgrownRingAreNotLost) {
  const auto pagesAtTheEnd = [&](bool deviceKeepsUp) {
    use("always");
    kvx_sequence* sequence = sequenceOf(70);
    for (const auto& [budget, tokens] : {std::pair{1, 1}, {1000, 900}}) {
      EXPECT_TRUE(succeeds(setBudget(sequence, {.recent_tokens = budget})));
      EXPECT_TRUE(succeeds(plan({{sequence, tokens}})));
      takeStep();
      if (deviceKeepsUp) driver->waitForAllStreams();
      stats();
    }
    driver->waitForAllStreams();
    return stats().pages;
  };
  EXPECT_EQ(pagesAtTheEnd(false), pagesAtTheEnd(true));
}

TEST_F(Policy, EachSequenceHasItsBudgetAndAForkInheritsIt) {
  use("always");
  kvx_budget budget{sizeof budget};
  ASSERT_TRUE(succeeds(kvx_library_get_budget(library, &budget)));
  EXPECT_EQ(budget.recent_tokens, 60);
  kvx_sequence* usual = sequenceOf(200);
  kvx_sequence* parent = sequenceOf(200);
  kvx_sequence* child = nullptr;
  ASSERT_TRUE(succeeds(setBudget(parent, {.recent_tokens = 10})));
  EXPECT_EQ(livePositions(parent).size(), 64);
  ASSERT_TRUE(succeeds(fork(parent, child)));
  ASSERT_TRUE(succeeds(plan({{usual, 1}, {child, 1}})));
  takeStep();
  EXPECT_EQ(livePositions(usual).size(), 65);
  EXPECT_EQ(livePositions(parent).size(), 64);
  EXPECT_EQ(livePositions(child).size(), 10);
}

TEST_F(Policy, APromptInChunksIsCutAtItsEnd) {
  use("prompt");
  kvx_sequence* sequence = createSequence();
  ASSERT_TRUE(succeeds(setBudget(sequence, {.recent_ratio = 0.5, .recent_tokens = -1})));
  ASSERT_TRUE(succeeds(kvx_sequence_set_prompt_length(sequence, 300)));
  ASSERT_TRUE(succeeds(plan({{sequence, 200}})));
  takeStep();
  EXPECT_EQ(livePositions(sequence).size(), 200);
  EXPECT_TRUE(refused(plan({{sequence, 101}}), "100 tokens of its prompt left"));
  EXPECT_TRUE(refused(plan({{sequence, 60}}, 2), "would pass the prompt's end"));
  ASSERT_TRUE(succeeds(plan({{sequence, 50}}, 3)));
  EXPECT_TRUE(fails(kvx_sequence_set_prompt_length(sequence, 9), KVX_INVALID_STATE, "0 of its 3"));
  // The plan's last step is more of the same prompt.
  for (const std::size_t live : {250, 300, 175}) {
    takeStep();
    EXPECT_EQ(livePositions(sequence).size(), live);
  }
}

TEST_F(Policy, RatiosAreOfThePromptTokensThatWereNeitherCancelledNorDropped) {
  use("always");
  kvx_sequence* sequence = createSequence();
  ASSERT_TRUE(succeeds(setBudget(sequence, {.recent_ratio = 0.5, .recent_tokens = -1})));
  for (const uint32_t tokens : {20, 1, 6, 1, 4}) take(sequence, tokens);
  ASSERT_TRUE(succeeds(drop(sequence, 9)));
  ASSERT_TRUE(succeeds(plan({{sequence, 500}})));
  take(sequence, 1);
  take(sequence, 1000);
  EXPECT_EQ(livePositions(sequence).size(), (20 + 2 + 1000) / 2);
}

TEST_F(Policy, ShortStepsAreDraftsOnlyOnceAPromptWasDeclared) {
  use("prompt");
  kvx_sequence* sequence = sequenceOf(100);
  take(sequence, 16);
  EXPECT_EQ(livePositions(sequence).size(), 64);
  EXPECT_TRUE(refused(drop(sequence, 1), "set_prompt_length"));

  ASSERT_TRUE(succeeds(kvx_sequence_set_prompt_length(sequence, 10)));
  take(sequence, 10);
  take(sequence, 16);
  EXPECT_TRUE(succeeds(drop(sequence, 6)));
  EXPECT_EQ(livePositions(sequence).size(), 74);
  take(sequence, 17);
  EXPECT_EQ(livePositions(sequence).size(), 64);
}

TEST_F(Policy, ForksStopSharingOnlyForAPromptThatEvicts) {
  use("prompt");
  const auto pagesHeld = [&] {
    driver->waitForAllStreams();
    return stats().pages;
  };
  kvx_sequence* parent = createSequence();
  kvx_sequence* child = nullptr;
  ASSERT_TRUE(succeeds(setBudget(parent, {.recent_tokens = 500})));
  take(parent, 400);
  const std::uint64_t alone = pagesHeld();
  ASSERT_TRUE(succeeds(fork(parent, child)));
  take(child, 50);
  EXPECT_LT(pagesHeld(), 2 * alone);
  take(child, 100);
  EXPECT_EQ(livePositions(child).front(), 50);
  EXPECT_EQ(livePositions(parent).size(), 400);
  EXPECT_GT(pagesHeld(), 2 * alone);
}

TEST_F(Policy, AForkSharesPagesUnlessEveryStepMayRewriteThem) {
  for (const bool always : {true, false}) {
    use(always ? "always" : "prompt");
    kvx_sequence* parent = createSequence();
    kvx_sequence* child = nullptr;
    ASSERT_TRUE(succeeds(setBudget(parent, {.recent_tokens = 400})));
    ASSERT_TRUE(succeeds(plan({{parent, 500}})));
    takeStep();
    driver->waitForAllStreams();
    const std::uint64_t pages = stats().pages;
    ASSERT_TRUE(succeeds(fork(parent, child)));
    EXPECT_EQ(stats().pages == 2 * pages, always);
    release(parent);
    sequenceOf(300);
    EXPECT_EQ(livePositions(child).size(), 400);
  }
}

TEST_F(Policy, ADropStopsWhereThePolicyHasActed) {
  use("always");
  EXPECT_TRUE(succeeds(drop(sequenceOf(72), 5)));
  kvx_sequence* sequence = sequenceOf(73);
  EXPECT_TRUE(refused(drop(sequence, 1), "policy newest has acted on the first 73"));
  ASSERT_TRUE(succeeds(plan({{sequence, 8}})));
  takeStep();
  EXPECT_TRUE(succeeds(drop(sequence, 8)));
  EXPECT_EQ(livePositions(sequence).back(), 72);

  use("prompt");
  EXPECT_TRUE(refused(drop(sequenceOf(10), 1), "has acted on the first 10"));
}

TEST_F(Policy, LaunchesFollowTheScope) {
  use("prompt");
  kvx_sequence* sequence = createSequence();
  const auto firstLayer = [&](std::string_view expected) {
    EXPECT_EQ(launches().substr(0, expected.size()), expected);
  };
  ASSERT_TRUE(succeeds(plan({{sequence, 10}}, 1, /*appendOnly=*/true)));
  takeStep();
  firstLayer("normalize observe record+select+tidy append normalize");
  ASSERT_TRUE(succeeds(plan({{sequence, 1}}, 2)));
  takeStep();
  firstLayer("step record+select+tidy append step");
  HostDriver::Graph graph;
  takeStep(&graph);
  driver->replay(graph);
  firstLayer("step observe record+select+tidy append step");

  use("shared");
  sequenceOf(10);
  firstLayer("step record select tidy append step");

  use("one_set");
  ASSERT_TRUE(succeeds(plan({{createSequence(), 10}})));
  EXPECT_TRUE(fails(kvx_cache_step(cache, &stepFor(2, 10).step, nullptr), KVX_INVALID_STATE,
                    "layer 0 must take its step before layer 2"));
  takeStep();
  const std::string layer = "step record+tidy append ";
  EXPECT_EQ(launches(), layer + layer + layer + "select tidy tidy ");
}

TEST_F(Policy, BadArguments) {
  kvx_budget budget{sizeof budget};
  EXPECT_TRUE(refused(kvx_library_get_budget(library, &budget), "no eviction policy"));
  EXPECT_TRUE(refused(setBudget(createSequence(), {.recent_tokens = 1}), "no eviction policy"));
  EXPECT_TRUE(succeeds(kvx_sequence_set_prompt_length(sequenceOf(1), 5)));

  use("prompt");
  kvx_sequence* sequence = createSequence();
  EXPECT_TRUE(refused(setBudget(sequence, {}), "all zero"));
  EXPECT_TRUE(refused(setBudget(sequence, {.heavy_ratio = 1.5}), "heavy_ratio is 1.5"));
  EXPECT_TRUE(refused(setBudget(sequence, {.heavy_ratio = 0.25, .pin_first = 4}), "both are 0"));
  EXPECT_TRUE(refused(setBudget(sequence, {.recent_ratio = NAN}), "recent_ratio is nan"));
  EXPECT_TRUE(refused(kvx_sequence_set_prompt_length(sequence, 0), "not 0"));
  EXPECT_TRUE(refused(kvx_sequence_set_prompt_length(sequenceOf(1), 1 << 30), "pass the limit"));

  ASSERT_TRUE(succeeds(plan({{sequence, 2}})));
  Step& made = stepFor(0, 2);
  const DLTensor hints = tensor(kF32, {2});
  made.step.hints = &hints;
  EXPECT_TRUE(refused(kvx_cache_step(cache, &made.step, nullptr), "no policy that reads hints"));
  made.q.byte_offset = 2;
  EXPECT_TRUE(refused(kvx_cache_step(cache, &made.step, nullptr), "q is not aligned"));
  made.step.q = nullptr;
  EXPECT_TRUE(refused(kvx_cache_append(cache, &made.step, nullptr), "newest reads attention"));

  const DLTensor scores = tensor(kF32, {kKvHeads, 2});
  const kvx_read read{.struct_size = sizeof read, .scores = &scores, .signal = "age"};
  EXPECT_TRUE(refused(kvx_sequence_read(sequence, &read, nullptr), "newest keeps: key_norm"));
}

class RandomPolicyCalls : public Policy, public testing::WithParamInterface<int> {
 protected:
  uint32_t below(std::size_t limit) { return random_() % limit; }

  void makeACall() {
    const uint32_t choice = sequences_.empty() ? 0 : below(20);
    kvx_sequence* sequence = choice == 0 ? createSequence() : sequences_[below(sequences_.size())];
    if (choice == 0) {
      sequences_.push_back(sequence);
      if (below(2)) expectAllowed(kvx_sequence_set_prompt_length(sequence, 10 * (1 + below(30))));
    } else if (choice == 1 || sequences_.size() > 5) {
      std::erase(sequences_, sequence);
      release(sequence);
    } else if (kvx_sequence* child = nullptr; choice < 4) {
      expectAllowed(fork(sequence, child));
      if (child) sequences_.push_back(child);
    } else if (choice < 6) {
      expectAllowed(drop(sequence, below(8)));
    } else if (choice == 6) {
      expectAllowed(setBudget(sequence, {.recent_tokens = 1 + below(200),
                                         .pin_first = below(3),
                                         .slack = below(40),
                                         .min_length = below(2) * below(300)}));
    } else if (choice == 7 && below(3) == 0) {
      expectAllowed(kvx_sequence_set_prompt_length(sequence, 10 * (1 + below(10))));
    } else if (choice == 7) {
      expectLiveTokens(sequence);
    } else if (choice == 8) {
      driver->runOldest(below(60));
    } else if (stepsLeft_ > 0 && choice < 18) {
      --stepsLeft_;
      takeStep();
    } else {
      planABatch();
    }
  }

  void expectLiveTokens(kvx_sequence* sequence) {
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      const std::vector<int> live = livePositions(sequence, layer);
      EXPECT_EQ(live.empty() ? 0 : live.back() + 1, tokensOf[sequence].size());
    }
  }

 private:
  static void expectAllowed(kvx_status status) {
    EXPECT_TRUE(status != KVX_DEVICE_ERROR && status != KVX_INTERNAL_ERROR) << kvx_last_error();
  }

  void planABatch() {
    Batch batch;
    for (kvx_sequence* sequence : sequences_) {
      if (below(3) != 0) batch.emplace_back(sequence, below(4) == 0 ? 10 * below(31) : below(3));
    }
    const uint32_t steps = 1 + (below(3) == 0 ? below(4) : 0);
    driver->allocationsLeft = below(5) == 0 ? below(4) : UINT64_MAX;
    const kvx_status status = plan(batch, steps, below(4) == 0);
    driver->allocationsLeft = UINT64_MAX;
    expectAllowed(status);
    if (status == KVX_OK) stepsLeft_ = steps;
  }

  std::mt19937 random_{static_cast<uint32_t>(GetParam())};
  std::vector<kvx_sequence*> sequences_;
  uint32_t stepsLeft_ = 0;
};

TEST_P(RandomPolicyCalls, AlwaysGiveTheDeviceWhatItNeeds) {
  use(GetParam() % 2 ? "always" : "prompt",
      {.max_bytes = below(2) * (120U << 10), .slab_bytes = below(2) * (2U << 10)});
  for (int call = 0; call < 300 && !HasFailure(); ++call) makeACall();
  for (const auto& [sequence, tokens] : tokensOf) expectLiveTokens(sequence);
  while (!tokensOf.empty()) release(tokensOf.begin()->first);
  EXPECT_EQ(stats().pages, 0);
  EXPECT_EQ(stats().ledger_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomPolicyCalls, testing::Range(0, 40));

}  // namespace
}  // namespace kvx::runtime

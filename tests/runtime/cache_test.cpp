// The runtime's contract, through the C API: what is kept, what is freed, and when the host waits.
#include <algorithm>
#include <random>

#include "tests/runtime/cache_fixture.h"

namespace kvx::runtime {
namespace {

using std::uint32_t;

class Contract : public CacheFixture {};

TEST_F(Contract, OnlyAFullPoolMakesTheHostWait) {
  const std::size_t waits = driver->waits;
  kvx_sequence* parent = sequenceOf(100);
  kvx_sequence* child = nullptr;
  ASSERT_TRUE(succeeds(fork(parent, child)));
  for (int round = 0; round < 100; ++round) {
    ASSERT_TRUE(succeeds(plan({{parent, 3}, {child, 1}})));
    takeStep();
    ASSERT_TRUE(succeeds(drop(parent, 1)));
    stats();
  }
  release(child);
  EXPECT_EQ(driver->waits, waits);
  expectStamps();
}

TEST_F(Contract, AStepAllocatesNothing) {
  ASSERT_TRUE(succeeds(plan({{createSequence(), 50}}, 10)));
  const Step& made = stepFor(0, 50);
  driver->allocationsLeft = 0;
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(succeeds(kvx_cache_step(cache, &made.step, nullptr)));
}

TEST_F(Contract, AForkCopiesRingsAndSharesPages) {
  kvx_sequence* parent = sequenceOf(200);
  const kvx_stats before = stats();
  kvx_sequence* child = nullptr;
  ASSERT_TRUE(succeeds(fork(parent, child)));
  EXPECT_EQ(stats().pages, before.pages);
  EXPECT_EQ(stats().ring_bytes, 2 * before.ring_bytes);
  release(parent);
  expectStamps();
  release(child);
  EXPECT_EQ(stats().pages, 0);
  EXPECT_EQ(stats().ring_bytes, 0);
}

TEST_F(Contract, CancelledStepsGiveTheirPagesBack) {
  kvx_sequence* sequence = sequenceOf(20);
  const std::uint64_t pages = stats().pages;
  ASSERT_TRUE(succeeds(plan({{sequence, 1}}, 500)));
  EXPECT_EQ(kvx_sequence_length(sequence), 520);
  EXPECT_GT(stats().pages, pages);
  ASSERT_TRUE(succeeds(plan({})));
  EXPECT_EQ(kvx_sequence_length(sequence), 20);
  EXPECT_EQ(stats().pages, pages);
}

TEST_F(Contract, APlanCollectsRetiredPagesBeforeItReportsAFullPool) {
  ASSERT_TRUE(succeeds(createCache(
      {.first_layer = kWindowedLayer, .layer_count = 1, .max_bytes = 8 << 10, .slab_bytes = 1})));
  kvx_sequence* sequence = createSequence();
  const Step& made = stepFor(kWindowedLayer, 16);
  const std::size_t waits = driver->waits;
  for (int round = 0; round < 100; ++round) {  // 25 KiB of pages in all
    ASSERT_TRUE(succeeds(plan({{sequence, 16}})));
    ASSERT_TRUE(succeeds(kvx_cache_step(cache, &made.step, nullptr)));
  }
  EXPECT_GT(driver->waits, waits);
}

TEST_F(Contract, AFailedPlanChangesNothingWhicheverAllocationFails) {
  ASSERT_TRUE(succeeds(createCache({.slab_bytes = 4 << 10, .splits = 3})));
  kvx_sequence* parent = sequenceOf(30);
  kvx_sequence* child = nullptr;
  ASSERT_TRUE(succeeds(fork(parent, child)));
  kvx_sequence* fresh = createSequence();
  int failures = 0;
  for (;; ++failures) {
    ASSERT_TRUE(succeeds(plan({{parent, 1}})));
    expectStamps();
    const kvx_stats before = stats();
    driver->allocationsLeft = failures;
    const kvx_status status = plan({{child, 200}, {fresh, 300}, {parent, 1}});
    driver->allocationsLeft = UINT64_MAX;
    if (status == KVX_OK) break;
    ASSERT_TRUE(fails(status, KVX_OUT_OF_MEMORY, "full"));
    const kvx_stats after = stats();
    EXPECT_EQ(after.pages, before.pages);
    EXPECT_EQ(after.ring_bytes, before.ring_bytes);
    EXPECT_LE(after.reserved_bytes, before.reserved_bytes);
    EXPECT_EQ(kvx_sequence_length(child), 30);
    takeStep();  // of the earlier plan
  }
  EXPECT_GT(failures, 5);
  takeStep();
  expectStamps();
}

TEST_F(Contract, AFailedForkLeavesNoChild) {
  ASSERT_TRUE(succeeds(createCache({.slab_bytes = 1})));
  kvx_sequence* parent = sequenceOf(100);
  kvx_sequence* child = parent;
  driver->allocationsLeft = 1;
  EXPECT_TRUE(fails(fork(parent, child), KVX_OUT_OF_MEMORY, "full"));
  driver->allocationsLeft = UINT64_MAX;
  EXPECT_EQ(child, nullptr);
  EXPECT_EQ(stats().sequences, 1);
  expectStamps();
}

// Page tables and an empty sequence's stand-in record come from the same pools, by size.
TEST_F(Contract, AReleasedSequencesMemoryIsNotReusedUnderItsPlannedSteps) {
  for (uint32_t steps = 2; steps <= 128; steps *= 2) {
    kvx_sequence* released = createSequence();
    ASSERT_TRUE(succeeds(plan({{released, 40}}, steps)));
    takeStep();
    release(released);
    createSequence();
    expectStamps();
    takeStep();
    expectStamps();
  }
}

TEST_F(Contract, AGraphThatRunsPastItsPlanIsReported) {
  kvx_sequence* sequence = sequenceOf(40);
  ASSERT_TRUE(succeeds(plan({{sequence, 1}})));
  HostDriver::Graph graph;
  takeStep(&graph);
  driver->replay(graph);
  driver->replay(graph);
  driver->waitForAllStreams();
  EXPECT_TRUE(fails(plan({{sequence, 1}}), KVX_INVALID_STATE, "more steps than were planned"));
  expectStamps();

  ASSERT_TRUE(succeeds(plan({{sequence, 2}})));
  driver->replay(graph);
  driver->waitForAllStreams();
  EXPECT_TRUE(fails(plan({}), KVX_INVALID_STATE, "too few rows"));
}

TEST_F(Contract, ACacheOutlivesItsLibrarysHandle) {
  kvx_library_release(std::exchange(library, nullptr));
  sequenceOf(100);
  expectStamps();
}

class RandomCalls : public CacheFixture, public testing::WithParamInterface<int> {
 protected:
  uint32_t below(std::size_t limit) { return random_() % limit; }
  kvx_sequence* anySequence() { return sequences_[below(sequences_.size())]; }

  void makeACall() {
    const uint32_t choice = sequences_.empty() ? 0 : below(16);
    if (choice == 0) {
      sequences_.push_back(createSequence());
    } else if (choice == 1 || sequences_.size() > 6) {
      kvx_sequence* sequence = anySequence();
      std::erase(sequences_, sequence);
      release(sequence);
    } else if (choice < 4) {
      kvx_sequence* child = nullptr;
      if (allowed(fork(anySequence(), child))) sequences_.push_back(child);
    } else if (choice < 6) {
      const kvx_status status = drop(anySequence(), below(17));
      if (status != KVX_INVALID_ARGUMENT) allowed(status);
    } else if (choice == 6) {
      expectStamps();
    } else if (choice == 7) {
      driver->runOldest(below(20));
    } else if (stepsLeft_ > 0 && choice < 15) {
      --stepsLeft_;
      takeStep();
    } else {
      planABatch();
    }
  }

 private:
  static bool allowed(kvx_status status) {
    EXPECT_TRUE(status == KVX_OK || status == KVX_OUT_OF_MEMORY || status == KVX_INVALID_STATE)
        << kvx_last_error();
    return status == KVX_OK;
  }

  void planABatch() {
    Batch batch;
    for (kvx_sequence* sequence : sequences_) {
      if (below(3) != 0) batch.emplace_back(sequence, below(below(6) == 0 ? 300 : 12));
    }
    const uint32_t steps = 1 + (below(3) == 0 ? below(4) : 0);
    const kvx_status status = plan(batch, steps, below(4) == 0);
    if (status == KVX_OUT_OF_MEMORY) return;
    ASSERT_TRUE(succeeds(status));
    stepsLeft_ = steps;
    for (const auto& [sequence, tokens] : batch) {
      EXPECT_EQ(kvx_sequence_length(sequence), tokensOf[sequence].size() + tokens * steps);
    }
  }

  std::mt19937 random_{static_cast<uint32_t>(GetParam())};
  std::vector<kvx_sequence*> sequences_;
  uint32_t stepsLeft_ = 0;
};

TEST_P(RandomCalls, KeepEveryToken) {
  const std::array<uint32_t, 3> drops{0, KVX_NO_DROP, 70};
  ASSERT_TRUE(succeeds(createCache({.max_drop = drops[below(drops.size())],
                                    .max_bytes = below(2) * (150U << 10),
                                    .slab_bytes = below(2) * (2U << 10),
                                    .splits = below(3)})));
  for (int call = 0; call < 300 && !HasFailure(); ++call) makeACall();
  expectStamps();
  while (!tokensOf.empty()) release(tokensOf.begin()->first);
  EXPECT_EQ(stats().pages, 0);
  EXPECT_EQ(stats().ring_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomCalls, testing::Range(0, 24));

// Layer 0 has two KV heads, layer 1 has no cache, and layer 2 has one KV head and a window.
TEST_F(Contract, LayersDifferInTheirHeadsOrHaveNoCache) {
  ASSERT_TRUE(succeeds(loadLibrary(nullptr, "hybrid")));
  EXPECT_TRUE(refused(createCache({.kv_heads = 1}), "differ in their number of KV heads"));
  EXPECT_TRUE(refused(createCache({.first_layer = 1, .layer_count = 1}), "has a KV cache"));
  kvx_layer_info info{sizeof info};
  for (const auto& [layer, heads] : {std::pair{2, 1}, {1, 0}}) {
    EXPECT_TRUE(succeeds(kvx_library_get_layer_info(library, layer, &info)));
    EXPECT_EQ(info.kv_heads, heads);
  }

  ASSERT_TRUE(succeeds(createCache()));
  kvx_sequence* sequence = createSequence();
  for (std::uint32_t token = 1; token <= 2; ++token) {
    ASSERT_TRUE(succeeds(plan({{sequence, 1}})));
    EXPECT_TRUE(succeeds(kvx_cache_step(cache, &stepFor(0, 1).step, nullptr)));
    Step& made = stepFor(kWindowedLayer, 1);
    EXPECT_TRUE(refused(kvx_cache_step(cache, &made.step, nullptr), "layer 1 has no KV cache"));
    made.step.layer = 2;
    EXPECT_TRUE(refused(kvx_cache_step(cache, &made.step, nullptr), "k has 2 heads"));
    made.k = made.v = tensor(kF16, {1, 1, kDim});
    *static_cast<std::uint32_t*>(made.k.data) = token;
    ASSERT_TRUE(succeeds(kvx_cache_step(cache, &made.step, nullptr)));
  }
  const DLTensor keys = tensor(kF32, {1, 2, kDim});
  const kvx_read read{sizeof read, 2, &keys};
  ASSERT_TRUE(succeeds(kvx_sequence_read(sequence, &read, nullptr)));
  ASSERT_TRUE(succeeds(kvx_device_wait(device, nullptr)));
  EXPECT_EQ(static_cast<std::uint32_t*>(keys.data)[0], 1);
  EXPECT_EQ(static_cast<std::uint32_t*>(keys.data)[kDim], 2);
}

}  // namespace
}  // namespace kvx::runtime

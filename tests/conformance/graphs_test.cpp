// A step captured once in a CUDA graph stays right whatever is planned afterwards.
#include <thread>

#include "tests/conformance/cuda_stream.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

class Graph : public testing::Test {
 protected:
  void SetUp() override {
    if (!environment.isCuda()) GTEST_SKIP() << "graphs are CUDA's";
  }

  std::function<void()> capture(CheckedCache& cache, std::vector<StepTensors>& tensors) {
    return captureGraph(stream(), [&] { cache.launch(tensors); });
  }
  [[nodiscard]] kvx_stream stream() const { return stream_.get(); }

 private:
  std::shared_ptr<void> stream_ = newStream();
};

// Each slab is one page, so the pool must grow under the graph.
constexpr kvx_cache_options kTinySlabs = {.kv_heads = 1, .slab_bytes = 1};

TEST_F(Graph, SurvivesFlushesAndPoolGrowth) {
  CheckedCache graphed(preset("kivi"), kTinySlabs, stream()), plain(preset("kivi"), kTinySlabs);
  Sequence &sequence = graphed.create(), &twin = plain.create();
  graphed.append({{sequence, 120}});
  plain.append({{twin, 120}});
  const Batch batch = {{sequence, 1}};
  std::vector<StepTensors> tensors = graphed.tensorsFor(batch);
  std::vector<StepTensors> twinTensors = plain.tensorsFor(batch);
  const std::uint64_t reservedBefore = graphed.stats().reserved_bytes;
  std::function<void()> replay;
  for (int step = 0; step < 200; ++step) {
    const Output output = graphed.check(batch, tensors, [&] {
      must(graphed.plan(batch));
      if (!replay) replay = capture(graphed, tensors);
      replay();
    });
    plain.feed({{twin, 1}}, twinTensors);
    must(plain.plan({{twin, 1}}));
    plain.launch(twinTensors);
    ASSERT_TRUE(output == plain.download(batch, twinTensors)) << "step " << step;
  }
  EXPECT_TRUE(graphed.read(sequence) == plain.read(twin));
  EXPECT_GT(graphed.stats().reserved_bytes, reservedBefore);
}

TEST_F(Graph, ServesOtherBatchesThanItWasCapturedFor) {
  Spec spec = {{kivi(2, 32), kivi(2, 32)}};
  spec.layers[1].window = 70;
  CheckedCache cache(spec, kTinySlabs, stream());
  Sequence &a = cache.create(), &b = cache.create();
  std::vector<StepTensors> tensors = cache.tensorsFor({{a, 1}}, {.spareRows = 39});
  std::function<void()> replay;
  const auto step = [&](const Batch& batch) {
    cache.check(batch, tensors, [&] {
      must(cache.plan(batch));
      if (!replay) replay = capture(cache, tensors);
      replay();
    });
  };
  step({{a, 1}});
  step({{b, 39}, {a, 1}});
  cache.append({{a, sized(700, 20000)}});  // its page table grows, and it is split
  step({{a, 1}, {b, 0}});
  Sequence& child = cache.fork(a);
  cache.drop(child, 5);
  cache.release(b);
  step({{child, 4}, {a, 1}});
  step({});
  cache.readAll();
}

TEST_F(Graph, OfTheCallersOwnPinsNoSchedule) {
  CheckedCache graphed(shortKivi(), {}, stream()), plain(shortKivi());
  Sequence &sequence = graphed.create(), &twin = plain.create();
  const Batch batch = {{sequence, 1}};
  std::vector<StepTensors> tensors = graphed.tensorsFor(batch);
  std::map<std::uint64_t, std::function<void()>> graphs;
  for (const int prompt : {1, 60, 200}) {
    EXPECT_TRUE(graphed.step({{sequence, prompt}}) == plain.step({{twin, prompt}}));
    EXPECT_STREQ(graphed.stats().schedule, plain.stats().schedule);
    for (int step = 0; step < 3; ++step) {
      const Output output = graphed.check(batch, tensors, [&] {
        must(graphed.plan(batch));
        std::uint64_t key = 0;
        must(kvx_cache_plan_graph(graphed.handle(), &key));
        if (!graphs.contains(key)) graphs[key] = capture(graphed, tensors);
        graphs[key]();
      });
      EXPECT_TRUE(output == plain.step({{twin, 1}}));
    }
  }
  EXPECT_LT(graphs.size(), 4U);
  must(graphed.plan({{sequence, 5}}));
  must(graphed.plan({}));
  EXPECT_EQ(kvx_sequence_length(sequence.handle), sequence.length) << "a plan can be cancelled";
}

TEST_F(Graph, EvictsAndRepacks) {
  for (const char* policy : {"h2o", "kvcachex"}) {
    CheckedCache cache(smallEvicting(policy), {.slab_bytes = 1}, stream());
    Sequence &old = cache.create(), &joining = cache.create();
    cache.setBudget(old, inTokens(250, 20));
    cache.setBudget(joining, inTokens(8, 4));
    cache.append({{old, 270}});
    std::vector<StepTensors> tensors = cache.tensorsFor({{old, 31}});
    must(cache.plan({{old, 1}}));
    const auto replay = capture(cache, tensors);
    cache.check({{old, 1}}, tensors, replay);

    cache.setBudget(old, inTokens(60, 10, 0, 3));
    const auto steps = [&](const Batch& batch, int count) {
      must(cache.plan(batch, count));
      for (int step = 0; step < count; ++step) cache.check(batch, tensors, replay);
    };
    cache.readAll();
    steps({{old, 1}, {joining, 30}}, 1);
    steps({{old, 1}, {joining, 1}}, sized(14, 80));
  }
}

TEST_F(Graph, ReplaysStepsPlannedAheadAndNoMore) {
  constexpr int kSteps = 40;
  CheckedCache cache(shortKivi(), kTinySlabs, stream());
  Sequence& sequence = cache.create();
  cache.append({{sequence, 60}});
  const Batch batch = {{sequence, 1}};
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  must(cache.plan(batch, kSteps));
  const auto replay = capture(cache, tensors);
  for (int step = 0; step < kSteps; ++step) cache.check(batch, tensors, replay);

  replay();
  must(kvx_device_wait(device(), stream()));
  EXPECT_EQ(cache.plan(batch), KVX_INVALID_STATE);
  cache.readAll();
  cache.step(batch);
}

TEST_F(Graph, ServesTheNextSequencesOfAClearedCache) {
  for (const Spec& spec : {shortKivi(), smallEvicting("h2o")}) {
    CheckedCache cache(spec, {}, stream());
    const std::uint64_t reservedAtFirst = cache.stats().reserved_bytes;
    std::vector<StepTensors> tensors;
    std::function<void()> replay;
    for (const int prompt : {150, 40}) {
      Sequence& sequence = cache.create();
      cache.append({{sequence, prompt}});
      const Batch batch = {{sequence, 1}};
      if (!replay) tensors = cache.tensorsFor(batch);
      must(cache.plan(batch));
      if (!replay) replay = capture(cache, tensors);
      cache.check(batch, tensors, replay);
      cache.readAll();

      // The clear releases the fork, and forgets the fault of a replay past the plan.
      kvx_sequence* fork = nullptr;
      must(kvx_sequence_fork(sequence.handle, stream(), &fork));
      replay();
      cache.release(sequence);
      captureGraph(stream(), [&] { kvx_cache_clear(cache.handle()); });
      EXPECT_EQ(cache.stats().sequences, 0U);
      EXPECT_EQ(cache.stats().reserved_bytes, reservedAtFirst);
    }
  }
}

// A garbage collector does this at any time, and in any thread.
TEST_F(Graph, SurvivesTheReleaseOfOtherCachesWhileItIsCaptured) {
  for (const bool inAnotherThread : {false, true}) {
    kvx_device* otherDevice = nullptr;
    kvx_cache* otherCache = nullptr;
    void *freed = nullptr, *leftOver = nullptr;
    must(kvx_device_open(environment.deviceId.c_str(), &otherDevice));
    must(kvx_cache_create(libraryFor(shortKivi()).get(), otherDevice, nullptr, &otherCache));
    must(kvx_device_allocate(otherDevice, 64 << 20, &freed));
    must(kvx_device_allocate(otherDevice, 100, &leftOver));
    const auto releaseAll = [&] {
      kvx_cache_release(otherCache);
      kvx_device_free(otherDevice, freed);
      kvx_device_release(otherDevice);  // and its modules
    };

    CheckedCache cache(shortKivi(), {}, stream());
    const Batch batch = {{cache.create(), 1}};
    std::vector<StepTensors> tensors = cache.tensorsFor(batch);
    must(cache.plan(batch));
    const auto replay = captureGraph(stream(), [&] {
      cache.launch(tensors);
      inAnotherThread ? std::thread(releaseAll).join() : releaseAll();
    });
    cache.check(batch, tensors, replay);
  }
}

TEST_F(Graph, AReleaseDuringACaptureStillWaitsForTheCachesWork) {
  struct Lender {
    std::vector<DeviceMemory> lent;
    std::function<bool()> workHasEnded;
    int givenBack = 0;
  } lender;
  const kvx_allocator allocator = {
      sizeof allocator, &lender,
      [](void* user, std::size_t bytes) {
        return static_cast<Lender*>(user)->lent.emplace_back(allocate(bytes)).get();
      },
      [](void* user, void* /*data*/, std::size_t /*bytes*/) {
        Lender& owner = *static_cast<Lender*>(user);
        if (owner.givenBack++ == 0) EXPECT_TRUE(owner.workHasEnded());
      }};
  const std::shared_ptr<void> busy = newStream();
  // With one block, a GPU is still at work long after the launches.
  std::optional<CheckedCache> old;
  old.emplace(shortKivi(), kvx_cache_options{.allocator = &allocator, .blocks = 1}, busy.get());
  Sequence& sequence = old->create();
  old->append({{sequence, sized(40, 20000)}});
  const int steps = sized(2, 400);
  std::vector<StepTensors> oldTensors = old->tensorsFor({{sequence, 1}});
  old->feed({{sequence, 1}}, oldTensors);

  CheckedCache cache(shortKivi(), {}, stream());
  const Batch batch = {{cache.create(), 1}};
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  must(cache.plan(batch));

  must(old->plan({{sequence, 1}}, steps));
  for (int step = 0; step < steps; ++step) old->launch(oldTensors);
  lender.workHasEnded = watchEnd(busy.get());
  const auto replay = captureGraph(stream(), [&] {
    old.reset();
    cache.launch(tensors);
  });
  EXPECT_GT(lender.givenBack, 0);
  cache.check(batch, tensors, replay);
}

}  // namespace
}  // namespace kvx::conformance

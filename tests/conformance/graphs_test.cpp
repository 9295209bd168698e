// A step captured once in a CUDA graph stays right whatever is planned afterwards.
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

}  // namespace
}  // namespace kvx::conformance

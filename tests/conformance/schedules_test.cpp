// However the work is divided, the result is right; and divided alike, it has the same bits.
#include <cstring>
#include <set>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

// Few blocks and many pages, so that each warp goes round its ring of pages.
void exerciseSchedules(const Spec& spec) {
  for (const std::string& schedule : spec.schedules) {
    const kvx_cache_options options = {.kv_heads = 1, .schedule = schedule.c_str(), .blocks = 2};
    exercise(spec, options, sized(1000, 12000));
    CheckedCache cache(spec, options);
    must(cache.plan({{cache.create(), 1}}));
    EXPECT_EQ(cache.stats().schedule, schedule);
  }
}

TEST(Schedules, ThreeInOneLibrary) {
  Spec spec = shortKivi();
  const std::vector<std::string> all = schedulesOf(spec);
  spec.schedules = {all[1], all[all.size() / 2], all.back()};
  exerciseSchedules(spec);
}

// Each way that scales and offsets enter the two products.
std::vector<Named<Spec>> scalings() {
  const Model model = {.qHeads = 6, .kvHeads = 1, .keyDim = 64};
  Spec transposed = shortKivi(model), bf16 = shortKivi(model);
  std::swap(transposed.layers[0].keys, transposed.layers[0].values);
  bf16.model.type = Type::BF16;
  std::vector<Named<Spec>> specs = {
      {"kivi", shortKivi(model)}, {"kivi_transposed", transposed}, {"kivi_bf16", bf16}};
  for (const char* name : {"kvcachex", "q5_0", "exl2-q4", "nf4", "fp8", "exl2-8bit", "f16"}) {
    specs.push_back({name, preset(name, model)});
  }
  return specs;
}

class QueryTiles : public testing::TestWithParam<Named<Spec>> {};

// With six heads, tiles are part empty in a decode step and span tokens in a longer one.
TEST_P(QueryTiles, OfEverySize) {
  Spec spec = GetParam().value;
  std::set<int> sizes;
  for (const std::string& schedule : schedulesOf(GetParam().value)) {
    const int size = std::stoi(schedule.substr(schedule.find("queries=") + strlen("queries=")));
    if (sizes.insert(size).second) spec.schedules.push_back(schedule);
  }
  for (const std::string& schedule : spec.schedules) {
    CheckedCache cache(spec, {.schedule = schedule.c_str(), .blocks = 5});
    Sequence& sequence = cache.create();
    cache.append({{sequence, sized(283, 4091)}});
    for (const int tokens : {1, 4, 2}) cache.step({{sequence, tokens}});
  }
}

INSTANTIATE_TEST_SUITE_P(Scaling, QueryTiles, testing::ValuesIn(scalings()), kByName);

// In parts, which shards can share.
constexpr int kParts = 8;
class ListedSchedules : public testing::TestWithParam<int> {};

TEST_P(ListedSchedules, AllMatchTheReference) {
  Spec spec = shortKivi();
  const std::vector<std::string> all = schedulesOf(spec);
  for (std::size_t i = GetParam(); i < all.size(); i += kParts) spec.schedules.push_back(all[i]);
  if (spec.schedules.empty()) GTEST_SKIP() << "there are only " << all.size() << " schedules";
  exerciseSchedules(spec);
}

INSTANTIATE_TEST_SUITE_P(Full, ListedSchedules, testing::Range(0, kParts));

TEST(Splits, AnyCountOnAnyGrid) {
  for (const auto& [splits, blocks] :
       {std::pair{1U, 0U}, {2U, 1U}, {7U, 2U}, {64U, 0U}, {0U, 1U}, {0U, 37U}}) {
    SCOPED_TRACE(testing::Message() << splits << " splits, " << blocks << " blocks");
    exercise(shortKivi(), {.kv_heads = 1, .blocks = blocks, .splits = splits}, sized(400, 5000));
  }
}

// Who merges what depends on which thread blocks are running together, and must not show in a bit.
TEST(Splits, ManyOfAWideTileGiveTheSameBitsOnAnyGrid) {
  const Spec spec = shortKivi({.qHeads = 8, .kvHeads = 1, .keyDim = 64, .sinks = true});
  for (const std::uint32_t splits : {5U, 19U, 40U, 101U, static_cast<unsigned>(sized(150, 1000))}) {
    SCOPED_TRACE(testing::Message() << splits << " splits");
    const auto run = [&](std::uint32_t blocks) {
      CheckedCache cache(spec, {.blocks = blocks, .splits = splits});
      cache.setSinks(1);
      Sequence& sequence = cache.create();
      cache.append({{sequence, sized(700, 20000)}});
      cache.step({{sequence, 1}});  // the next step finds the counters as this one left them
      return cache.step({{sequence, 1}}, {.outIsF32 = true});
    };
    const Output together = run(splits);
    EXPECT_TRUE(run(1) == together);
    EXPECT_TRUE(run(splits * 2 / 3) == together);
  }
}

TEST(Splits, EmptyOnesAddNothing) {
  for (const Spec& spec : {preset("kivi"), preset("f16"), preset("q4_0")}) {
    CheckedCache cache(spec, {.kv_heads = 1, .splits = 8});
    Sequence& sequence = cache.create();
    const std::vector<float> out = cache.step({{sequence, 1}}).out;
    const auto value = sequence.originals[0][0].values[0];
    for (std::size_t i = 0; i < out.size(); ++i) ASSERT_EQ(out[i], value[i % value.size()]);
  }
}

TEST(Splits, OnesOutsideTheWindowAddNothing) {
  Spec spec = shortKivi();
  spec.layers[0].window = 70;
  CheckedCache cache(spec, {.kv_heads = 1, .splits = 8});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 600}});
  cache.step({{sequence, 1}});
  cache.step({{sequence, 80}});
}

// Blocks finish in any order, and pages lie elsewhere in each cache.
TEST(Repeats, GiveTheSameBits) {
  const auto run = [](std::uint64_t slabBytes) {
    CheckedCache cache(shortKivi(), {.slab_bytes = slabBytes});
    Sequence &a = cache.create(), &b = cache.create();
    cache.append({{a, sized(500, 9000)}, {b, sized(90, 700)}});
    return cache.step({{a, 1}, {b, 4}}, {.outIsF32 = true});
  };
  const Output first = run(0);
  for (int repeat = 1; repeat <= sized(2, 5); ++repeat) {
    EXPECT_TRUE(run(repeat * 50000) == first) << repeat;
  }
}

// Queues every plan and step before it looks at any, as an engine does.
std::vector<Output> decodeAhead(const Spec& spec, int stepsPerPlan, bool waits) {
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence &a = cache.create(), &b = cache.create();
  cache.append({{a, sized(120, 1000)}, {b, 20}});
  const Batch batch = {{a, 1}, {b, 3}};
  std::vector<std::vector<StepTensors>> steps(sized(32, 64));
  std::vector<Output> outputs;
  for (auto& tensors : steps) {
    tensors = cache.tensorsFor(batch);
    if (!waits) cache.feed(batch, tensors);
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto run = [&] {
      if (i % stepsPerPlan == 0) must(cache.plan(batch, stepsPerPlan));
      cache.launch(steps[i]);
    };
    if (waits) {
      cache.check(batch, steps[i], run);
    } else {
      run();
    }
  }
  outputs.reserve(steps.size());
  for (const auto& tensors : steps) outputs.push_back(cache.download(batch, tensors));
  cache.readAll();
  return outputs;
}

TEST(Repeats, NotWaitingBetweenStepsChangesNoBit) {
  Spec windowed = shortKivi();
  windowed.layers[0].window = 40;
  EXPECT_TRUE(decodeAhead(shortKivi(), 16, false) == decodeAhead(shortKivi(), 16, true));
  EXPECT_TRUE(decodeAhead(windowed, 1, false) == decodeAhead(windowed, 1, true));
}

}  // namespace
}  // namespace kvx::conformance

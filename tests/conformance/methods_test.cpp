// The methods that decode each page once. `--method` runs every other test with one of them too.
#include <gmock/gmock.h>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

constexpr Model kWideModel = {.qHeads = 6, .kvHeads = 1, .keyDim = 64, .type = Type::BF16};

class DecodingOnce : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (schedulesOf(kivi4(), GetParam()).empty()) {
      GTEST_SKIP() << environment.target << " lacks the method " << GetParam();
    }
  }

  static Spec kivi4() { return {{kivi(4, 32)}, kWideModel}; }

  // With the method's widest query tile alone.
  static Spec forced(Spec spec = kivi4()) {
    spec.schedules = {schedulesOf(spec, GetParam()).back()};
    return spec;
  }
};

TEST_P(DecodingOnce, OneCallMixesDecodingDraftsAndChunks) {
  CheckedCache cache(forced(), {.blocks = 5});
  Sequence &decoding = cache.create(), &drafting = cache.create(), &chunked = cache.create(),
           &fresh = cache.create();
  cache.append({{decoding, sized(300, 9000)}, {drafting, sized(190, 3000)}});
  for (int chunk = 0; chunk < 2; ++chunk) {
    cache.step({{decoding, 1}, {chunked, sized(90, 700)}, {drafting, 5}, {fresh, 3 * chunk}});
  }
  cache.readAll();
}

TEST_P(DecodingOnce, WithAWindowASoftCapAndSinks) {
  Spec spec = kivi4();
  spec.model.sinks = true;
  spec.layers[0].window = 150;
  spec.layers[0].softcap = 3;
  CheckedCache cache(forced(spec), {.splits = 3});
  cache.setSinks(1);
  Sequence& sequence = cache.create();
  cache.append({{sequence, 333}});
  for (const int tokens : {1, 40, 7}) cache.step({{sequence, tokens}});
}

// The reference judges what the policy evicts, and so the logits that the step left for it.
TEST_P(DecodingOnce, AroundHoles) {
  CheckedCache cache(forced(evicting(kivi4(), "h2o")), {.splits = 2});
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(200, 40));
  cache.append({{sequence, 250}});
  for (const int tokens : {1, 1, 1, 9, 1}) cache.step({{sequence, tokens}});
}

// With no page to wait for, nothing else keeps one warp's result off another's scratch.
TEST_P(DecodingOnce, AFirstPromptWithWideRotatedValues) {
  const Spec spec = preset("exl2-q4", {.qHeads = 4, .kvHeads = 1, .keyDim = 256});
  if (schedulesOf(spec, GetParam()).empty()) GTEST_SKIP() << "no such schedule fits this layout";
  CheckedCache cache(forced(spec));
  cache.step({{cache.create(), 12}});
}

TEST_P(DecodingOnce, TheGainFallsInAnyPage) {
  for (const int large : {0, 3, 6}) {
    SCOPED_TRACE(testing::Message() << "in page " << large);
    CheckedCache cache(forced(), {.splits = 1});
    Sequence& sequence = cache.create([=](const Cell& cell) {
      const float size = cell.position / 64 == large ? 1e12F : 1e-3F;
      return cell.noise() * cell.pick(1e-12F, size, size);
    });
    cache.append({{sequence, 460}});
    cache.step({{sequence, 2}}, {.outIsF32 = true});
  }
}

// The small values alone make the output, since the large ones' keys repel the queries.
TEST_P(DecodingOnce, SmallValuesSurviveLargeOnesThatGetNoAttention) {
  CheckedCache cache(forced(), {.splits = 1});
  Sequence& sequence = cache.create([](const Cell& cell) {
    if (cell.position < 32) return cell.pick(1, -8, 2000 * cell.noise());
    return cell.pick(1, 0, 0) + cell.noise() * cell.pick(0.1F, 1, 1);
  });
  cache.append({{sequence, 400}});
  cache.step({{sequence, 2}});
}

// Rotating a query rounds it. The error grows with the keys, so from some size on it must be
// mended. A mean of 100 is just below that size.
TEST_P(DecodingOnce, RotatedQueriesMeetKeysOfAnySize) {
  for (const auto [size, mean] :
       {std::pair{1.0F, 3000.0F}, {1.0F, 100.0F}, {4.0F, 0.0F}, {200.0F, 0.0F}}) {
    SCOPED_TRACE(testing::Message() << "keys of " << size << " around " << mean);
    CheckedCache cache(forced(preset("kvx", kWideModel)), {.splits = 1});
    Sequence& sequence = cache.create([=](const Cell& cell) {
      const bool isLarge = cell.position / 64 % 3 == 1;
      const float key = cell.noise() * (isLarge ? size : 1) + (cell.channel == 5 ? mean : 0);
      return cell.pick(cell.noise(), key, cell.noise());
    });
    cache.append({{sequence, 700}});
    cache.step({{sequence, 9}});
  }
}

// With no scale, every token would round a level the same way, while the values themselves cancel.
TEST_P(DecodingOnce, ATablesRoundingsAverageOut) {
  CheckedCache cache(forced({{{{}, unscaledSigns()}}, {.qHeads = 2, .kvHeads = 1, .keyDim = 64}}));
  Sequence& sequence =
      cache.create([](const Cell& cell) { return cell.noise() * cell.pick(0.1F, 1, 1); });
  cache.append({{sequence, 600}});
  cache.step({{sequence, 2}});
}

// A weight's rounding moves all of a group's channels alike, so with one group nothing averages.
TEST_P(DecodingOnce, ManyQueriesOfANarrowHeadWithOneGroup) {
  CheckedCache cache(forced(preset("q4_0", {.qHeads = 32, .kvHeads = 1, .keyDim = 16})));
  Sequence& sequence = cache.create([](const Cell& cell) {
    return cell.noise() * cell.pick(0.3F, 1, cell.channel == cell.position % 16 ? 4 : 1);
  });
  cache.append({{sequence, 700}});
  cache.step({{sequence, 100}});
}

// Their rounding is many octaves, which must not make a weight overflow or all of them vanish.
TEST_P(DecodingOnce, EqualLogitsInTheBillions) {
  CheckedCache cache(forced(), {.splits = 1});
  Sequence& sequence = cache.create([](const Cell& cell) { return cell.pick(3e4F, 5e4F, 3); });
  cache.append({{sequence, sized(900, 9000)}});
  EXPECT_THAT(cache.step({{sequence, 2}}).out, testing::Each(3.0F));
}

TEST_P(DecodingOnce, NeitherStridesNorTheGridChangeABit) {
  const auto run = [](std::uint32_t blocks, const Form& form) {
    CheckedCache cache(forced(), {.blocks = blocks, .splits = 3});
    Sequence& sequence = cache.create();
    cache.append({{sequence, sized(260, 5000)}}, form);
    return cache.step({{sequence, 25}}, form);
  };
  const Output packed = run(0, {});
  EXPECT_TRUE(packed == run(1, {}));
  EXPECT_TRUE(packed == run(0, {.placement = {.rowsBefore = 1, .gap = 1}}));
}

INSTANTIATE_TEST_SUITE_P(Method, DecodingOnce,
                         testing::Values("registers", "shared", "wgmma", "channels"),
                         [](const auto& info) { return info.param; });

TEST(LongSteps, TakeWiderTilesUnasked) {
  const Spec spec = preset("kivi");
  if (schedulesOf(spec, "shared").empty())
    GTEST_SKIP() << environment.target << " has no such tile";
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  must(cache.plan({{sequence, 1}}));
  EXPECT_THAT(cache.stats().schedule, testing::HasSubstr("queries=4,"));
  must(cache.plan({{sequence, 4096}}));
  EXPECT_THAT(cache.stats().schedule, testing::HasSubstr("queries=128,"));
}

}  // namespace
}  // namespace kvx::conformance

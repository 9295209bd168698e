// Numbers that broke other caches, with results that are known without the reference.
#include <gmock/gmock.h>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"

namespace kvx::conformance {
namespace {

using testing::Each;
using testing::FloatNear;

Data constant(float query, float key, float value) {
  return [=](const Cell& cell) { return cell.pick(query, key, value); };
}

// The output of the last of `tokens`, and the cache after it.
struct Result {
  std::vector<float> out;
  reference::Tokens held;
};

Result decodeAfter(const Spec& spec, const Data& data, int tokens) {
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence& sequence = cache.create(data);
  cache.append({{sequence, tokens - 1}});
  return {cache.step({{sequence, 1}}).out, cache.read(sequence)[0][0]};
}

void expectExactly(float x, const Spec& spec) {
  SCOPED_TRACE(spec.preset);
  const auto [out, held] = decodeAfter(spec, constant(1, x, x), 257);
  EXPECT_THAT(out, Each(x));
  EXPECT_THAT(held.keys.cells, Each(x));
  EXPECT_THAT(held.values.cells, Each(x));
}

TEST(GroupWithNoRange, DecodesToItsValueWhereThereIsAnOffset) {
  for (const char* name : {"kivi", "minikv", "q4_1", "q5_1"}) expectExactly(3.25, preset(name));
}

TEST(GroupWithNoRange, ZeroStaysZeroInEveryPreset) {
  for (const auto& [name, layouts] : reference::presets()) expectExactly(0, preset(name));
}

TEST(F16Overflow, LogitsBeyondItsRange) {
  for (const char* name : {"kivi", "f16", "q4_1"}) {
    for (const int tokens : {5, 300}) {
      for (const float key : {200.0F, -200.0F}) {
        EXPECT_THAT(decodeAfter(preset(name), constant(200, key, 1), tokens).out, Each(1.0F))
            << name << ", " << tokens << " tokens, keys of " << key;
      }
    }
  }
}

// Every group holds both 60000 and -60000.
float hugeRange(const Cell& cell) {
  if (cell.role == Role::Query) return cell.noise() / 30000;
  const int phase = (cell.position + cell.channel) % 16;
  return phase == 0 ? 60000 : phase == 1 ? -60000 : 17000 * cell.noise();
}

TEST(F16Overflow, AGroupWhoseRangeIsBeyondIt) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create(hugeRange);
  cache.append({{sequence, 200}});
  cache.step({{sequence, 1}});
  const reference::Tokens &held = cache.read(sequence)[0][0], &given = sequence.originals[0][0];
  constexpr float kOneLevel = 40000;
  EXPECT_THAT(held.keys.cells, testing::Pointwise(FloatNear(kOneLevel), given.keys.cells));
  EXPECT_THAT(held.values.cells, testing::Pointwise(FloatNear(kOneLevel), given.values.cells));
}

TEST(F16Overflow, EveryPresetAttendsOverHugeNumbers) {
  for (const auto& [name, layouts] : reference::presets()) {
    CheckedCache cache(preset(name), {.kv_heads = 1});
    Sequence& sequence = cache.create(hugeRange);
    cache.append({{sequence, 200}});
    cache.step({{sequence, 1}}, {.outIsF32 = true});
  }
}

TEST(Bf16Range, AValueBeyondF16) {
  for (const int tokens : {5, 200}) {
    const Spec spec = shortKivi({.type = Type::BF16});
    EXPECT_THAT(decodeAfter(spec, constant(1, 1, 0x1p20), tokens).out, Each(0x1p20F)) << tokens;
  }
}

TEST(SoftCap, BringsLogitsTogether) {
  Spec spec = shortKivi();
  spec.layers[0].softcap = 50;
  spec.layers[0].scale = 1;
  const auto data = [](const Cell& cell) {
    const bool even = cell.position % 2 == 0;
    return cell.pick(cell.channel == 0 ? 1 : 0, even ? 300 : 200, even ? 1 : 0);
  };
  for (const int tokens : {2, 200}) {
    EXPECT_THAT(decodeAfter(spec, data, tokens).out, Each(FloatNear(0.5082F, 5e-4F))) << tokens;
  }
}

TEST(SinkLogit, CountsOnceAtAnySplitCount) {
  for (const std::uint32_t splits : {0, 1, 2, 8, 64}) {
    SCOPED_TRACE(splits);
    CheckedCache cache(shortKivi({.sinks = true}), {.kv_heads = 1, .splits = splits});
    cache.setSinks(0);
    Sequence& sequence = cache.create(constant(0, 1, 1));
    cache.append({{sequence, 2}});
    EXPECT_THAT(cache.step({{sequence, 1}}).out, Each(0.75F));
    cache.append({{sequence, 251}});
    EXPECT_THAT(cache.step({{sequence, 1}}).out, Each(255.0F / 256));
  }
}

TEST(SinkLogit, MayDwarfEveryTokenOrBeAbsent) {
  for (const float logit : {200.0F, -200.0F, -INFINITY}) {
    SCOPED_TRACE(logit);
    CheckedCache cache(shortKivi({.sinks = true}), {.kv_heads = 1, .splits = 3});
    cache.setSinks(logit);
    Sequence& sequence = cache.create();
    cache.append({{sequence, 150}});
    cache.step({{sequence, 2}});
  }
}

// The gain of the tensor cores' operand follows the scales of the pages that a warp has met.
TEST(LargeTokens, MayComeInAnyPage) {
  for (const Type type : {Type::F16, Type::BF16}) {
    for (const int large : {0, 5, 9}) {
      SCOPED_TRACE(testing::Message() << "in page " << large);
      CheckedCache cache(shortKivi({.type = type}), {.kv_heads = 1, .splits = 1});
      Sequence& sequence = cache.create([=](const Cell& cell) {
        const float size = cell.position / 64 == large ? 4000 : 0.01F;
        return cell.noise() * cell.pick(0.001F, size, size);
      });
      cache.append({{sequence, 700}});
      cache.step({{sequence, 1}}, {.outIsF32 = true});
    }
  }
}

TEST(LargeTokens, DoNoHarmOnceTheyLeaveTheWindow) {
  Spec spec = shortKivi();
  spec.layers[0].window = 100;
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence& sequence = cache.create([](const Cell& cell) {
    return ordinary(cell) * (cell.position < 64 ? cell.pick(1, 1000, 1000) : 1);
  });
  cache.append({{sequence, 100}});
  cache.append({{sequence, 200}});
  cache.step({{sequence, 1}});
}

TEST(LargeTokens, DoNoHarmOnceTheyAreDropped) {
  CheckedCache cache(preset("q4_1"), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 100}});
  sequence.data = [](const Cell& cell) { return 1000 * ordinary(cell); };
  cache.append({{sequence, 8}});
  cache.drop(sequence, 8);
  sequence.data = ordinary;
  cache.step({{sequence, 1}});
}

}  // namespace
}  // namespace kvx::conformance

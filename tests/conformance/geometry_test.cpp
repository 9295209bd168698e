// Shapes of attention, and layouts that no preset has.
#include <gmock/gmock.h>

#include <format>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"

namespace kvx::conformance {
namespace {

using reference::kWholeRow;
using reference::shippedFormat;

constexpr reference::Residual kBlock32 = {.block = true, .tokens = 32};

Spec with(Spec spec, int window, float softcap = 0, float scale = 0) {
  spec.preset.clear();
  spec.layers[0].window = window;
  spec.layers[0].softcap = softcap;
  spec.layers[0].scale = scale;
  return spec;
}

Spec alike(const Layout& layout, const Model& model = {}) { return {{{layout, layout}}, model}; }

Layout minMax(int bits, int tokens, int channels, reference::Residual residual = {}) {
  return {shippedFormat("min_max"), bits, tokens, channels, residual};
}

std::vector<Named<Spec>> geometries() {
  std::vector<Named<Spec>> specs = {
      {"keys192_values128", shortKivi({.keyDim = 192, .valueDim = 128})},
      {"dim100_by_channels", preset("q4_0", {.keyDim = 100})},
      {"dim100_rotated", preset("exl2-q4", {.keyDim = 100})},
      {"dim17_unquantized", preset("f16", {.keyDim = 17})},
      {"one_head_each", shortKivi({.qHeads = 2})},
      {"bf16", preset("kivi", {.type = Type::BF16})},
      {"bf16_unquantized", preset("f16", {.type = Type::BF16})},
      {"scale", with(shortKivi(), 0, 0, 0.2F)},
      {"softcap", with(shortKivi(), 0, 2)},
      {"sinks", shortKivi({.sinks = true})},
      {"window_unquantized", with(preset("f16"), 50)},
  };
  for (const int dim : {16, 64, 80, 96, 100, 256}) {
    specs.push_back({std::format("dim{}", dim), shortKivi({.keyDim = dim})});
  }
  // Within a step, within the residual, across pages, and longer than some of the sequences.
  for (const int window : {1, 2, 20, 100, 2000}) {
    specs.push_back({std::format("window{}", window), with(shortKivi(), window)});
  }
  return specs;
}

std::vector<Named<Spec>> layouts() {
  const auto table = shippedFormat("nf4"), fp8 = shippedFormat("e4m3_absmax");
  Layout rotatedByTokens = minMax(3, 32, 1, kBlock32);
  rotatedByTokens.rotation = {64, 1};
  std::vector<Named<Spec>> specs = {
      {"keys_by_channels_values_by_tokens", {{{minMax(4, 1, 32), minMax(4, 32, 1)}}}},
      {"tiles_with_offsets", alike(minMax(6, 16, kWholeRow, {.tokens = 5}))},
      {"groups_of_48_and_80", {{{minMax(4, 48, 1), minMax(2, 1, 80, {true, 7})}}}},
      {"only_keys_quantized", {{{minMax(4, 32, 1, kBlock32), {}}}}},
      {"only_values_quantized", {{{{}, minMax(4, 1, 32, {.tokens = 20})}}}},
      {"table_by_tokens", alike({table, 4, 32, 1})},
      {"fp8_by_tokens", alike({fp8, 8, 16, 1})},
      {"rotated_by_tokens", alike(rotatedByTokens)},
  };
  for (const int bits : {1, 3, 5, 6, 7, 8}) {
    specs.push_back({std::format("kivi{}", bits), {{kivi(bits, 32)}}});
  }
  return specs;
}

class Shape : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Shape, MatchesTheReference) { exercise(GetParam().value); }

INSTANTIATE_TEST_SUITE_P(Geometry, Shape, testing::ValuesIn(geometries()), kByName);
INSTANTIATE_TEST_SUITE_P(Layout, Shape, testing::ValuesIn(layouts()), kByName);

class HeadRatio : public testing::TestWithParam<Named<Spec>> {};

TEST_P(HeadRatio, EachQueryHeadReadsItsOwnKvHead) {
  CheckedCache cache(GetParam().value);
  const Model& model = cache.model();
  Sequence& sequence = cache.create([](const Cell& cell) {
    return cell.role == Role::Value ? static_cast<float>(cell.head) : cell.noise();
  });
  cache.append({{sequence, 70}});
  const std::vector<float> out = cache.step({{sequence, 1}}).out;
  for (int head = 0; head < model.qHeads; ++head) {
    const auto first = out.begin() + head * model.outDim();
    const int kvHead = head / model.headRatio();
    EXPECT_THAT(std::vector(first, first + model.outDim()), testing::Each(kvHead)) << head;
  }
}

TEST_P(HeadRatio, MatchesTheReference) { exercise(GetParam().value, {.kv_heads = 1}); }

std::vector<Named<Spec>> headRatios() {
  std::vector<Named<Spec>> specs;
  for (const auto& [qHeads, kvHeads] : {std::pair{28, 4}, {40, 8}, {64, 4}, {71, 1}, {9, 3}}) {
    specs.push_back({std::format("{}_over_{}", qHeads, kvHeads),
                     shortKivi({.qHeads = qHeads, .kvHeads = kvHeads, .keyDim = 64})});
  }
  return specs;
}

INSTANTIATE_TEST_SUITE_P(Odd, HeadRatio, testing::ValuesIn(headRatios()), kByName);

TEST(MixedWidths, RunOnTheFastPath) {
  Spec spec = {{kivi(8, 32)}};
  spec.layers[0].values.bits = 4;
  exercise(spec);
  if (!environment.isCuda()) return;
  EXPECT_THAT(generate(spec, {"--emit=cuda", "--kernel=step"}), testing::HasSubstr("mma_f16("));
}

// Layers 0 and 3 are alike, so they share a class without being neighbours.
Spec mixedLayers() {
  return {{kivi(2, 32), with(shortKivi(), 40).layers[0], preset("q4_0").layers[0], kivi(2, 32)}};
}

TEST(Layers, EachHasItsOwnLayoutAndAttention) { exercise(mixedLayers(), {.kv_heads = 1}); }

TEST(Layers, ACacheMayTakeSomeLayersAndOtherHeads) {
  exercise(mixedLayers(), {.first_layer = 2, .layer_count = 2, .kv_heads = 3});
}

}  // namespace
}  // namespace kvx::conformance

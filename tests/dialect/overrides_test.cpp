#include "tests/dialect/fixture.h"

namespace kvx {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

class OverridesTest : public SpecTest {
 protected:
  // Its formats' regions are gone.
  LayerSpec layerOf(llvm::StringRef name, const Overrides& overrides) {
    return valueOf(preset(name, shaped(overrides))).cache.classes.at(0);
  }

  std::string refusal(llvm::StringRef name, const Overrides& overrides) {
    return errorOf(preset(name, shaped(overrides)));
  }

  static std::vector<int> windowsOf(const LoadedSpec& spec) {
    std::vector<int> windows;
    windows.reserve(spec.cache.classOfLayer.size());
    for (const int index : spec.cache.classOfLayer) {
      windows.push_back(spec.cache.classes[index].window);
    }
    return windows;
  }

  static Attention layerWith(int window) {
    return {
        .qHeads = 16, .kvHeads = 8, .headDim = 256, .sinks = true, .window = window, .softcap = 50};
  }

  const Model alternating_{.source = "config.json",
                           .layers = {layerWith(64), layerWith(0), layerWith(64), layerWith(0)},
                           .dtype = FloatType::BF16};
};

TEST_F(OverridesTest, KeyAndValueBitsWinOverBits) {
  const LayerSpec layer = layerOf("kivi", {.bits = 3, .keyBits = 8});
  EXPECT_EQ(layer.keys.bits, 8);
  EXPECT_EQ(layer.values.bits, 3);
  EXPECT_EQ(layerOf("kivi", {.bits = 3, .keyBits = 8, .valueBits = 1}).values.bits, 1);
}

TEST_F(OverridesTest, ExactFirstTokensAreAtLeastThePinnedOnes) {
  EXPECT_EQ(layerOf("kivi", {}).exactFirst, 0);
  EXPECT_EQ(layerOf("kvx", {}).exactFirst, 4);
  EXPECT_EQ(layerOf("kvx", {.exactFirst = 0}).exactFirst, 0);
  EXPECT_EQ(layerOf("kvcachex", {.exactFirst = 2}).exactFirst, 16);
  EXPECT_EQ(layerOf("kvcachex", {.eviction = {.pinFirst = 5000}}).exactFirst, 128);
  EXPECT_THAT(refusal("f16", {.exactFirst = 2}), testing::HasSubstr("would change nothing"));
  EXPECT_THAT(refusal("kivi", {.exactFirst = 129}), testing::StartsWith("--exact-first: "));
}

TEST_F(OverridesTest, RotateIsAsInLlamaCpp) {
  const LayerSpec layer = layerOf("q4_0", {.headDim = 256, .rotate = true});
  EXPECT_EQ(layer.keys.rotation.value_or(Rotation{}).size, 256);
  EXPECT_EQ(layer.values.rotation.value_or(Rotation{}).size, 64);
  const LayerSpec uneven = layerOf("q4_0", {.headDim = 96, .rotate = true});
  EXPECT_EQ(uneven.keys.rotation.value_or(Rotation{}).size, 32);
  EXPECT_FALSE(layerOf("exl3", {.rotate = false}).keys.rotation);
  EXPECT_THAT(refusal("kvx", {.rotate = true}), testing::HasSubstr("would change nothing"));
}

TEST_F(OverridesTest, TheWidthChoosesATable) {
  for (const int bits : {3, 4}) {
    const LayerSpec layer = layerOf("turboquant", {.bits = bits});
    EXPECT_EQ(layer.keys.format.value_or(Format{}).table.size(), 1U << bits);
  }
}

TEST_F(OverridesTest, SixteenBitsMeansAsGiven) {
  const LayerSpec layer = layerOf("kivi", {.keyBits = 16, .groupSize = 64});
  EXPECT_FALSE(layer.keys.format);
  EXPECT_EQ(layer.keys.residual.tokens, 0);
  EXPECT_EQ(layer.values.groupChannels, 64);
  EXPECT_EQ(refusal("f16", {.bits = 16}), "no error");
}

TEST_F(OverridesTest, GroupSizeFollowsTheGroupsAxis) {
  const LayerSpec kivi = layerOf("kivi", {.groupSize = 64});
  EXPECT_EQ(std::pair(kivi.keys.groupTokens, kivi.keys.groupChannels), std::pair(64, 1));
  EXPECT_EQ(std::pair(kivi.values.groupTokens, kivi.values.groupChannels), std::pair(1, 64));
  const TensorSpec tile = layerOf("kvcachex", {.groupSize = 16}).keys;
  EXPECT_EQ(std::pair(tile.groupTokens, tile.groupChannels), std::pair(16, 128));
  EXPECT_EQ(layerOf("fp8", {.groupSize = 32}).keys.groupChannels, 32);
}

TEST_F(OverridesTest, ResidualLengthKeepsTheKind) {
  const LayerSpec kivi = layerOf("kivi", {.residualLength = 32});
  EXPECT_EQ(kivi.keys.residual.kind, Residual::Kind::Block);
  EXPECT_EQ(kivi.values.residual.kind, Residual::Kind::Sliding);
  EXPECT_EQ(kivi.values.residual.tokens, 32);
  EXPECT_EQ(layerOf("kivi", {.residualLength = 0}).keys.residual.kind, Residual::Kind::Sliding);
  EXPECT_EQ(layerOf("q8_0", {.residualLength = 5}).keys.residual.tokens, 5);
}

TEST_F(OverridesTest, ARefusalNamesItsFlag) {
  EXPECT_EQ(refusal("kivi", {.bits = 9}), "--bits: @min_max takes 1 to 8 bits, not 9");
  EXPECT_EQ(refusal("fp8", {.valueBits = 4}), "--v-bits: @e4m3_absmax takes 8 bits, not 4");
  EXPECT_EQ(refusal("q8_0", {.keyBits = 1}), "--k-bits: @ggml_absmax takes 2 to 8 bits, not 1");
  EXPECT_THAT(refusal("f16", {.bits = 4}), StartsWith("--bits: would change nothing"));
  EXPECT_THAT(refusal("exl2-8bit", {.groupSize = 32}), HasSubstr("has no groups"));
  EXPECT_THAT(refusal("kivi", {.groupSize = 0}), StartsWith("--group-size: "));
  EXPECT_THAT(refusal("kivi", {.groupSize = 48}), StartsWith("--group-size: a block's"));
  EXPECT_THAT(refusal("kivi", {.residualLength = 100}), StartsWith("--residual-length: a block's"));
  EXPECT_THAT(refusal("q8_0", {.residualLength = -1}), StartsWith("--residual-length: "));
  EXPECT_THAT(refusal("kivi", {.layers = 0}), StartsWith("--layers: "));
  EXPECT_THAT(refusal("kivi", {.qHeads = 0}), StartsWith("--q-heads: "));
  EXPECT_THAT(refusal("kivi", {.kvHeads = 0}), StartsWith("--kv-heads: "));
  EXPECT_THAT(refusal("kivi", {.kvHeads = 3}), StartsWith("--kv-heads: "));
  EXPECT_THAT(refusal("kivi", {.headDim = 513}), StartsWith("--head-dim: "));
  EXPECT_THAT(refusal("kivi", {.valueDim = 0}), StartsWith("--value-dim: "));
  EXPECT_THAT(refusal("kivi", {.dtype = FloatType::F32}), StartsWith("--dtype: "));
  EXPECT_THAT(refusal("kivi", {.slidingWindow = -1}), StartsWith("--sliding-window: "));
  EXPECT_THAT(refusal("kivi", {.attentionChunk = -1}), StartsWith("--attention-chunk: "));
  EXPECT_THAT(refusal("kivi", {.softcap = NAN}), StartsWith("--softcap: "));
  EXPECT_THAT(refusal("kivi", {.scale = 0}), StartsWith("--scale: "));
}

TEST_F(OverridesTest, AModelGivesAClassForEachKindOfLayer) {
  const LoadedSpec spec = valueOf(preset("kivi", {.model = alternating_}));
  EXPECT_EQ(spec.cache.classOfLayer, (std::vector{0, 1, 0, 1}));
  EXPECT_EQ(windowsOf(spec), (std::vector{64, 0, 64, 0}));
  const LayerSpec& layer = spec.cache.classes[1];
  EXPECT_EQ(layer.dtype, FloatType::BF16);
  EXPECT_EQ(layer.softcap, 50);
  EXPECT_EQ(layer.scale, 0.0625F);
  EXPECT_TRUE(layer.sinks);
  EXPECT_EQ(valueOf(text(spec.text)).text, spec.text);
}

TEST_F(OverridesTest, UnlikeLayersSurviveTheResolvedText) {
  const Attention narrow{
      .qHeads = 8, .kvHeads = 4, .headDim = 64, .valueDim = 32, .sinks = true, .window = 9};
  const Attention wide{.qHeads = 4, .kvHeads = 1, .headDim = 512, .window = 9, .isChunked = true};
  for (const auto& [usual, other] : {std::pair{narrow, wide}, {wide, narrow}}) {
    const Model model{.layers = {std::nullopt, usual, other, std::nullopt, usual}};
    const LoadedSpec spec = valueOf(text(valueOf(preset("kvx", {.model = model})).text));
    ASSERT_EQ(spec.cache.classOfLayer, (std::vector{kNoClass, 0, 1, kNoClass, 0}));
    for (const auto& [got, wanted] : llvm::zip(spec.cache.classes, std::array{usual, other})) {
      EXPECT_EQ(
          std::tie(got.qHeads, got.kvHeads, got.keys.dim, got.sinks, got.isChunked),
          std::tie(wanted.qHeads, wanted.kvHeads, wanted.headDim, wanted.sinks, wanted.isChunked));
      EXPECT_EQ(got.values.dim, wanted.valueChannels());
    }
  }
}

TEST_F(OverridesTest, ARangeNeedsALayerWithACache) {
  const Model hybrid{.layers = {std::nullopt, layerWith(0)}};
  const auto with = [&](const std::string& range) {
    return errorOf(text("kvx.cache @c { kvx.keys none kvx.values none kvx.layers " + range +
                            " { kvx.keys @nf4 group 1x64 } }",
                        {.model = hybrid}));
  };
  EXPECT_EQ(with("0 to 1"), "no error");
  EXPECT_THAT(with("0"), HasSubstr("layer 0 has no KV cache"));
  EXPECT_EQ(errorOf(preset("kivi", {.model = hybrid, .layers = 1})),
            "--layers: no layer has a KV cache");
}

TEST_F(OverridesTest, FlagsAmendAModel) {
  EXPECT_EQ(windowsOf(valueOf(preset("kivi", {.model = alternating_, .layers = 5}))),
            (std::vector{64, 0, 64, 0, 64}));
  const LoadedSpec spec = valueOf(
      preset("kivi", {.model = alternating_, .headDim = 64, .slidingWindow = 8, .sinks = false}));
  ASSERT_EQ(spec.cache.classes.size(), 1);
  EXPECT_EQ(spec.cache.classes[0].values.dim, 64);
  EXPECT_EQ(spec.cache.classes[0].scale, 0.125F);
  EXPECT_FALSE(spec.cache.classes[0].sinks);
}

TEST_F(OverridesTest, AModelReplacesTheSpecsOwnWithItsWindows) {
  const std::string resolved = valueOf(preset("kivi", {.model = alternating_})).text;
  const Attention layer{.qHeads = 4, .kvHeads = 4, .headDim = 64};
  const Model plain{.layers = {layer, layer}};
  EXPECT_EQ(valueOf(text(resolved, {.model = plain})).text,
            valueOf(preset("kivi", {.model = plain})).text);
  const char* modelless =
      "kvx.cache @c { kvx.keys none kvx.values none kvx.layers -1 { kvx.attention sliding_window 8 "
      "} }";
  EXPECT_EQ(windowsOf(valueOf(text(modelless, {.model = plain}))), (std::vector{0, 8}));
}

TEST_F(OverridesTest, AModelOutOfRangeIsNamed) {
  Model wide = alternating_;
  wide.layers[3] = {.qHeads = 1, .kvHeads = 1, .headDim = 576};
  EXPECT_EQ(errorOf(preset("kivi", {.model = wide})),
            "config.json: the head dim must be from 16 to 512, not 576");
}

}  // namespace
}  // namespace kvx

// The reference against results worked out by hand.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/reference/presets.h"
#include "tests/reference/stream.h"

namespace kvx::reference {
namespace {

float decode(const char* format, int bits, float min, float max, float x) {
  const Group group{min, max, -min > max ? min : max, bits};
  return Quantizer(*shippedFormat(format), group).decode(x);
}

TEST(Reference, RoundsToNearestEven) {
  EXPECT_EQ(roundTo(Type::F16, 2049), 2048);
  EXPECT_EQ(roundTo(Type::F16, 2051), 2052);
  EXPECT_EQ(roundTo(Type::F16, 0x3p-25F), 0x2p-24F);
  EXPECT_EQ(roundTo(Type::F16, 65520), INFINITY);
  EXPECT_EQ(saturateTo(Type::F16, -1e9), -65504);
  EXPECT_EQ(roundTo(Type::BF16, 259), 260);
}

TEST(Reference, FormatsDecodeAsDefined) {
  EXPECT_EQ(decode("min_max", 2, 1, 7, 2), 1) << "half a level goes to the even code";
  EXPECT_EQ(decode("min_max", 2, 3.25, 3.25, 3.25), 3.25);
  EXPECT_EQ(decode("min_max", 2, -60000, 60000, 60000), 60000);
  EXPECT_EQ(decode("ggml_absmax", 8, -127, 3, 2.5), 3) << "halves go away from zero";
  EXPECT_EQ(decode("ggml_peak", 4, -7.9F, 8, -7.9F), -7) << "the peak's opposite is clamped";
  EXPECT_EQ(decode("ggml_min_max", 4, 0, 15, 2.5), 3);
  EXPECT_EQ(decode("absmax", 4, 0, 8, 8), 7);
  EXPECT_EQ(decode("e4m3_absmax", 8, 0, 448, 17), 16);
  EXPECT_EQ(decode("e4m3_absmax", 8, 0, 448, -19), -20);
  EXPECT_EQ(decode("e5m2_truncated", 8, 0, 0, -1.99F), -1.75);
  EXPECT_EQ(decode("nf4", 4, -2, 2, 1.8F), 2);
}

TEST(Reference, ResidualsFlushWholeGroups) {
  const Preset& kivi = presets().at("kivi");
  EXPECT_EQ(quantizedTokens(kivi.keys, 300), 256);
  EXPECT_EQ(quantizedTokens(kivi.values, 300), 172);
  EXPECT_EQ(quantizedTokens(presets().at("kvcachex").keys, 191), 48);
}

TEST(Reference, RotationGathersEachStride) {
  const Matrix row{9, {1, 0, 1, 2, 1, 0, 1, 0, 5}};
  EXPECT_EQ(rotated({4, 2}, row).cells, (std::vector<float>{2, 0, 0, 0, 1, -1, 1, -1, 5}));
}

TEST(Reference, AWrongCodeIsFound) {
  const Layout layout{shippedFormat("min_max"), 2};
  const Matrix originals{4, {0, 1.2F, 1.7F, 3}};
  const auto mismatch = [&](std::vector<float> cells, Division division) {
    return findMismatch(layout, Type::F16, originals, {4, std::move(cells)}, division);
  };
  EXPECT_EQ(mismatch({0, 1, 2, 3}, Division::Exact), "");
  EXPECT_NE(mismatch({0, 1, 1, 3}, Division::Exact), "");
  EXPECT_EQ(mismatch({0, 1, 1, 3}, Division::Approximate), "");
  EXPECT_NE(mismatch({0, 2, 1, 3}, Division::Approximate), "") << "two are too many";
  EXPECT_NE(mismatch({0, 1, 0, 3}, Division::Approximate), "") << "two levels are too far";
  EXPECT_NE(mismatch({0, 1, NAN, 3}, Division::Approximate), "");
}

TEST(Reference, AttendsWithCapsSinksAndWindows) {
  const Tokens tokens{{0, 1, 2}, {1, {300, 200, 0}}, {1, {1, 0, 1}}};
  const float one = 1, zero = 0;
  EXPECT_NEAR(attend({.softcap = 50}, {{&one, 1}, 1}, tokens).out[0], 0.5082, 1e-4);
  const AttentionResult sunk = attend({}, {{&zero, 1}, 2, 0.0F}, tokens);
  EXPECT_DOUBLE_EQ(sunk.out[0], 0.5);
  EXPECT_DOUBLE_EQ(sunk.logSumExp, std::log(4));
  EXPECT_DOUBLE_EQ(attend({.window = 2}, {{&zero, 1}, 2}, tokens).out[0], 0.5);
}

TEST(Reference, AWindowCountsPositionsAndNotRows) {
  const Tokens tokens{{0, 7, 9}, {1, {0, 0, 0}}, {1, {8, 2, 4}}};
  const float zero = 0;
  EXPECT_DOUBLE_EQ(attend({.window = 3}, {{&zero, 1}, 9}, tokens).out[0], 3);
}

TEST(Reference, WrongPositionsAreFound) {
  const Tokens originals{{0, 1}, {1, {5, 5}}, {1, {6, 6}}};
  const auto mismatch = [&](int window, int position) {
    const Tokens held{{position}, {1, {5}}, {1, {6}}};
    return findMismatch(Layer{.window = window}, Type::F16, originals, held, Division::Exact);
  };
  EXPECT_EQ(mismatch(1, 1), "");
  EXPECT_NE(mismatch(1, 0), "");
  EXPECT_NE(mismatch(0, 1), "") << "a token is missing";
}

}  // namespace
}  // namespace kvx::reference

// Keys with a large constant in a few channels, as Qwen2.5 has.
#include <cmath>
#include <map>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"

namespace kvx::conformance {
namespace {

constexpr Model kOneHead = {.qHeads = 1, .kvHeads = 1, .keyDim = 128};

// RoPE turns the constant by `speed` radians a token. The first token is an attention sink, and
// unlike the others. Values have the same constant.
Data withConstant(float constant, float speed) {
  return [=](const Cell& cell) {
    if (cell.role == Role::Query || cell.position == 0) return cell.noise();
    const float angle = speed * static_cast<float>(cell.position);
    const float part = cell.channel == 7   ? std::cos(angle)
                       : cell.channel == 9 ? std::sin(angle)
                                           : 0;
    return cell.noise() + constant * part;
  };
}

using Keys = std::map<int, std::vector<float>>;  // by position

Keys keysOf(CheckedCache& cache, Sequence& sequence) {
  const reference::Tokens& held = cache.read(sequence)[0][0];
  Keys keys;
  for (int row = 0; row < held.count(); ++row) {
    keys[held.positions[row]].assign(held.keys[row].begin(), held.keys[row].end());
  }
  return keys;
}

// The root mean square, over the keys that are not exact.
double errorOf(const Keys& keys, const Sequence& sequence) {
  double squares = 0, count = 0;
  for (const auto& [position, key] : keys) {
    const auto given = sequence.originals[0][0].keys[position];
    if (std::ranges::equal(key, given)) continue;
    for (std::size_t c = 0; c < key.size(); ++c) squares += std::pow(key[c] - given[c], 2);
    count += static_cast<double>(key.size());
  }
  return std::sqrt(squares / count);
}

// A prompt, and then later turns.
double errorAfterStoring(const Spec& spec, const Data& data) {
  CheckedCache cache(spec);
  Sequence& sequence = cache.create(data);
  if (spec.policy) cache.setBudget(sequence, inTokens(0, 2000));
  for (const int tokens : {500, 64, 64, 200}) cache.append({{sequence, tokens}});
  return errorOf(keysOf(cache, sequence), sequence);
}

TEST(Means, ALargeConstantCostsKvxNothing) {
  const Spec spec = preset("kvx", kOneHead);
  const double plain = errorAfterStoring(spec, withConstant(0, 0));
  EXPECT_LT(errorAfterStoring(spec, withConstant(300, 0)), 1.025 * plain);
  EXPECT_LT(errorAfterStoring(spec, withConstant(300, 2e-4F)), 1.025 * plain);
  EXPECT_LT(errorAfterStoring(evicting(spec, "streaming"), withConstant(300, 0)), 1.025 * plain);
}

// Over these tokens the constant moves three times as far as a key's noise reaches, so a single
// mean would double the error.
TEST(Means, FollowAConstantThatTurnsUnderAPolicy) {
  const Spec spec = evicting(preset("kvx", kOneHead), "streaming");
  EXPECT_LT(errorAfterStoring(spec, withConstant(300, 2e-4F)),
            1.3 * errorAfterStoring(spec, withConstant(0, 0)));
}

TEST(Means, AnOldTokenLosesNothingToNeighboursThatComeAndGo) {
  constexpr int kOld = 20;
  CheckedCache cache(evicting(preset("kvx", kOneHead), "streaming"));
  Sequence& sequence = cache.create(withConstant(300, 1e-3F));
  cache.setBudget(sequence, inTokens(0, 300, kOld));
  cache.append({{sequence, 320}});
  const Keys first = keysOf(cache, sequence);
  Keys before = first;
  int changed = 0;
  for (int turn = 0; turn < 12; ++turn) {
    cache.append({{sequence, 101}});
    const Keys now = keysOf(cache, sequence);
    for (int position = 0; position < kOld; ++position) {
      ASSERT_EQ(now.at(position), first.at(position)) << position << " in turn " << turn;
    }
    const auto oldest = now.upper_bound(kOld);
    changed += before.at(oldest->first) != oldest->second ? 1 : 0;
    before = now;
  }
  EXPECT_GT(changed, 0) << "no neighbour joined them";
}

std::vector<Named<Spec>> centredLayouts() {
  std::vector<Named<Spec>> specs{{"kvx", preset("kvx", kOneHead)}};
  const auto add = [&](const char* name, int dim, const char* format, int bits, int channels) {
    Layout layout{reference::shippedFormat(format), bits, 1, channels};
    layout.meanTokens = 32;
    specs.push_back({name, {{{layout, layout}}, {.qHeads = 1, .kvHeads = 1, .keyDim = dim}}});
  };
  add("strips_of_several_tiles", 80, "min_max", 5, 16);
  add("scales_of_one_byte", 64, "nvfp4", 4, 16);
  add("wide_heads", 288, "min_max", 4, 32);
  return specs;
}

class Repack : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Repack, QuantizesAgainOnlyTheTokensThatMeetAnotherMean) {
  CheckedCache cache(evicting(GetParam().value, "scored"));
  const float speed = 2e-5F * std::sqrt(static_cast<float>(GetParam().value.model.keyDim));
  Sequence& sequence = cache.create(withConstant(300, speed));
  cache.setBudget(sequence, inTokens(2000, 0));
  cache.append({{sequence, 900}});
  const Keys before = keysOf(cache, sequence);
  const std::uint64_t pages = cache.stats().pages;
  cache.setBudget(sequence, inTokens(600, 0));
  cache.evict(sequence);
  const Keys after = keysOf(cache, sequence);
  EXPECT_LT(cache.stats().pages, pages);
  const auto changed = std::ranges::count_if(
      after, [&](const auto& token) { return token.second != before.at(token.first); });
  EXPECT_GT(changed, 0);
  EXPECT_LT(changed, std::ssize(after) / 2);
  EXPECT_LT(errorOf(after, sequence), 1.5 * errorOf(before, sequence));
  cache.step({{sequence, 1}});
}

INSTANTIATE_TEST_SUITE_P(Layout, Repack, testing::ValuesIn(centredLayouts()), kByName);

}  // namespace
}  // namespace kvx::conformance

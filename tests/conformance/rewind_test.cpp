// Going back further than a drop can.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

using testing::HasSubstr;

// The relative error of the first head's keys or values, from one position up to another.
double errorOf(CheckedCache& cache, Sequence& sequence, reference::Matrix reference::Tokens::* side,
               int begin, int end) {
  const reference::Tokens& held = cache.read(sequence)[0][0];
  double error = 0, size = 0;
  for (int row = 0; row < held.count(); ++row) {
    const int position = held.positions[row];
    if (position < begin || position >= end) continue;
    const std::span original = (sequence.originals[0][0].*side)[position];
    for (std::size_t channel = 0; channel < original.size(); ++channel) {
      error += std::pow((held.*side)[row][channel] - original[channel], 2);
      size += std::pow(original[channel], 2);
    }
  }
  return std::sqrt(error / size);
}

class Rewind : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Rewind, CostsOnlyTheReopenedGroupAndOnlyOneQuantization) {
  constexpr int kKept = 229, kReopened = 128;
  CheckedCache cache(GetParam().value, {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 650}});
  Sequence& untouched = cache.fork(sequence);
  const std::uint64_t pages = cache.stats().pages;
  cache.rewind(sequence, 650 - kKept);
  cache.step({{sequence, 1}, {untouched, 1}});
  cache.append({{sequence, 300}});
  cache.step({{sequence, 3}});
  for (const auto side : {&reference::Tokens::keys, &reference::Tokens::values}) {
    const auto error = [&](Sequence& of, int begin, int end) {
      return errorOf(cache, of, side, begin, end);
    };
    EXPECT_EQ(error(sequence, 0, kReopened), error(untouched, 0, kReopened));
    // Two independent errors add up to the square root of 2 times one.
    EXPECT_LT(error(sequence, kReopened, kKept), 1.5 * error(untouched, kReopened, kKept));
    EXPECT_LT(error(sequence, 256, 384), 1.1 * error(untouched, 256, 384));
  }
  cache.release(untouched);
  cache.rewind(sequence, sequence.length - 100);
  EXPECT_LT(cache.stats().pages, pages / 3);
}

INSTANTIATE_TEST_SUITE_P(Each, Rewind,
                         testing::Values(Named<Spec>{"kivi", preset("kivi")},
                                         Named<Spec>{"kvx", preset("kvx")}),
                         kByName);

TEST(Rewinds, WithinADropsReachLeaveNoTrace) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 120}});
  Sequence& twin = cache.fork(sequence);
  cache.append({{sequence, 16}});
  cache.rewind(sequence, 16);
  EXPECT_TRUE(cache.read(sequence) == cache.read(twin));
}

TEST(Rewinds, LetDraftsBeDroppedExactlyAfterwardsButNoMore) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 300}});
  cache.rewind(sequence, 175);
  const Contents before = cache.read(sequence);
  cache.step({{sequence, 9}});
  cache.drop(sequence, 9);
  EXPECT_TRUE(cache.read(sequence) == before);
  EXPECT_EQ(cache.tryDrop(sequence, 1), KVX_INVALID_ARGUMENT);
}

TEST(Rewinds, StopWhereASlidingWindowHasMovedOn) {
  Spec spec = {{kivi(2, 32), kivi(2, 32)}};
  spec.layers[1].window = 70;
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 86}});
  cache.rewind(sequence, 60);
  cache.append({{sequence, 200}});
  EXPECT_EQ(kvx_sequence_rewind(sequence.handle, 17, nullptr), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), HasSubstr("the window of layer 1 has moved on"));
  EXPECT_EQ(kvx_sequence_rewind(sequence.handle, 227, nullptr), KVX_INVALID_ARGUMENT);
  cache.step({{sequence, 1}});
}

TEST(Rewinds, UnderAPolicyKeepTheSurvivorsAndLeaveAForkAlone) {
  for (const char* policy : {"h2o", "snapkv", "kvcachex"}) {
    SCOPED_TRACE(policy);
    CheckedCache cache(withEnoughLayers(smallEvicting(policy)));
    Sequence& sequence = cache.create();
    cache.setBudget(sequence, inTokens(260, 40));
    cache.append({{sequence, 420}});
    Sequence& child = cache.fork(sequence);
    cache.rewind(child, 290);
    cache.step({{child, 1}, {sequence, 1}});
    cache.append({{child, 90}});
    cache.readAll();
    cache.append({{child, 300}});
    EXPECT_EQ(cache.read(child)[0][0].count(), 300);
  }
}

}  // namespace
}  // namespace kvx::conformance

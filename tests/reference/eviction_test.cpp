// The judge of evictions, shown right and wrong ones.
#include <gtest/gtest.h>

#include "tests/reference/evictor.h"
#include "tests/reference/presets.h"

namespace kvx::reference {
namespace {

bool accepts(const Column& priorities, std::vector<int> kept, const Quota& quota, bool due = true) {
  const Ballot ballot{{0, 1, 2, 3}, priorities, std::move(kept)};
  return findWrongChoice({&ballot, 1}, quota, 0, 4, {due}).empty();
}

TEST(Choice, TheLowestGoAndTheOlderOfEquals) {
  EXPECT_TRUE(accepts({5, 1, 1, 9}, {0, 2, 3}, {.heavy = 3}));
  EXPECT_FALSE(accepts({5, 1, 1, 9}, {0, 1, 3}, {.heavy = 3}));
  EXPECT_FALSE(accepts({5, 1, 1, 9}, {0, 3}, {.heavy = 3})) << "too many went";
  EXPECT_FALSE(accepts({5, 1, 1, 9}, {0, 2, 3}, {.heavy = 3}, false));
  EXPECT_TRUE(accepts({-INFINITY, NAN, 0, 0}, {0, 2, 3}, {.heavy = 3}));
}

TEST(Choice, ANearTieMayGoEitherWay) {
  const Column priorities = {{1, 1.1}, {1.05, 1.2}, {1.3, 1.4}, 9};
  EXPECT_TRUE(accepts(priorities, {0, 2, 3}, {.heavy = 3}));
  EXPECT_TRUE(accepts(priorities, {1, 2, 3}, {.heavy = 3}));
  EXPECT_FALSE(accepts(priorities, {0, 1, 3}, {.heavy = 3}));
}

TEST(Choice, PinnedAndRecentTokensStay) {
  EXPECT_TRUE(accepts({0, 5, 6, 0}, {0, 2, 3}, {1, 1, 1}));
  EXPECT_FALSE(accepts({0, 5, 6, 0}, {1, 2, 3}, {1, 1, 1}));
  EXPECT_FALSE(accepts({0, 5, 6, 0}, {0, 1, 2}, {1, 1, 1}));
}

TEST(Choice, HeadsShareABudgetBeyondWhatEachIsSureOf) {
  const auto shared = [](std::vector<int> weak, std::vector<int> strong) {
    const Ballot ballots[] = {{{0, 1, 2}, {1, 2, 3}, std::move(weak)},
                              {{0, 1, 2}, {7, 8, 9}, std::move(strong)}};
    return findWrongChoice(ballots, {.heavy = 2}, 1, 3, {true}).empty();
  };
  EXPECT_TRUE(shared({2}, {0, 1, 2}));
  EXPECT_FALSE(shared({1, 2}, {1, 2}));
  EXPECT_FALSE(shared({1}, {0, 1, 2}));
}

TEST(Choice, PoolingStopsAtTheWindow) {
  Ballot ballot{{0, 1, 5, 6}, {3, 0, 6, 99}};
  pool({.observedQueries = 1, .pooling = Pooling::Average, .poolSize = 3}, 7, ballot);
  const double wanted[] = {1, 3, 2, 99};
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(ballot.priorities[i].high, wanted[i], 1e-4);
}

TEST(Choice, VotesAreUncertainOnlyAtTheCut) {
  const Column voter = {9, {4, 5}, {4.5, 6}, 1};
  const Column votes = countVotes({&voter, 1}, 2);
  const std::pair<double, double> wanted[] = {{1, 1}, {0, 1}, {0, 1}, {0, 0}};
  for (int i = 0; i < 4; ++i) EXPECT_EQ(std::pair(votes[i].low, votes[i].high), wanted[i]);
}

TEST(Quota, FollowsRatiosPyramidsAndTheLeast) {
  Policy pyramid = policies().at("minikv");
  pyramid.pyramid = 7;
  EXPECT_EQ(quotaOf(pyramid, {}, 1000, 0, 32), (Quota{0, 250, 464}));
  EXPECT_EQ(quotaOf(pyramid, {}, 1000, 31, 32), (Quota{0, 250, 35}));
  EXPECT_EQ(quotaOf(pyramid, {}, 200, 0, 32), (Quota{0, 64, 118}));
  EXPECT_EQ(quotaOf(pyramid, {}, 200, 31, 32), (Quota{0, 64, 9}));
  EXPECT_EQ(quotaOf(policies().at("h2o"), {}, 100, 0, 1), (Quota{0, 64, 64}));
}

TEST(Store, SurvivorsAreGroupedAndThenStayAsTheyAre) {
  Store store({shippedFormat("min_max"), 1, 2, 1}, Type::F16, 1, Division::Exact);
  const auto reads = [&](const std::vector<int>& positions, std::vector<float> cells) {
    return store.check(positions, {1, std::move(cells)}).empty();
  };
  store.add(std::vector{0, 1, 2, 3}, {1, {1, 50, 3, 7}});
  store.vanish(std::vector{1});
  EXPECT_FALSE(reads({0, 2, 3}, {1, 50, 7}));
  EXPECT_TRUE(reads({0, 2, 3}, {1, 3, 7}));
  EXPECT_FALSE(reads({0, 2, 3}, {1, 2, 7})) << "no page has a hole, so none was repacked";
}

}  // namespace
}  // namespace kvx::reference

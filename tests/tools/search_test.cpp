// The tuner's decisions, on given times.
#include "autotune/search/search.h"

#include <gtest/gtest.h>

#include "autotune/search/schedule_order.h"

namespace kvx::autotune {
namespace {

using Texts = std::vector<std::string>;

void timed(Search& search, const std::string& schedule, double microseconds, bool isFinal = false) {
  search.add({schedule}, {.schedule = schedule, .isFinal = isFinal, .stepUs = microseconds});
}

Texts finalistsOf(const Search& search) {
  Texts schedules;
  for (const Candidate& finalist : search.finalists()) schedules.push_back(finalist.schedule);
  return schedules;
}

TEST(Order, FewestPassesFirstAndNoIdleTiles) {
  const Texts all = {"warps=2,queries=4", "warps=1,queries=4", "queries=8,blocks=3", "queries=16"};
  EXPECT_EQ(likelySchedules(all, 4), (Texts{all[0], all[1]}));
  EXPECT_EQ(likelySchedules(all, 7), (Texts{all[2], all[0], all[1]}));
  EXPECT_EQ(likelySchedules(all, 16), (Texts{all[3], all[2], all[0], all[1]}));
}

TEST(Search, ATileIsDroppedOnlyAfterSeveralSlowTries) {
  Search search;
  search.known = "warps=5,queries=4";
  timed(search, "queries=8", 100);
  timed(search, "warps=1,queries=4", 130);
  timed(search, "warps=2,queries=4", 200);
  EXPECT_FALSE(search.isHopeless("warps=4,queries=4"));
  timed(search, "warps=3,queries=4", 140);
  EXPECT_TRUE(search.isHopeless("warps=4,queries=4"));
  EXPECT_FALSE(search.isHopeless("warps=4,queries=8"));
  EXPECT_FALSE(search.isHopeless(search.known));
  timed(search, search.known, 120);
  EXPECT_FALSE(search.isHopeless("warps=4,queries=4"));
}

TEST(Search, TheFinalsDecideAndARejectionThereCounts) {
  Search search;
  search.usual = "usual";
  search.room = 8;
  timed(search, "usual", 150);
  timed(search, "d", 104);
  timed(search, "c", 103);
  timed(search, "b", 102);
  timed(search, "a", 100);
  timed(search, "slow", 120);
  EXPECT_EQ(finalistsOf(search), (Texts{"a", "b", "c", "usual"}));

  search.add({"a"}, {.schedule = "a", .isFinal = true, .rejection = "it hung"});
  EXPECT_EQ(search.best()->schedule, "b");
  search.room = 2;
  EXPECT_EQ(finalistsOf(search), (Texts{"b", "c"}));

  timed(search, "b", 111, /*isFinal=*/true);
  timed(search, "c", 110, /*isFinal=*/true);
  EXPECT_EQ(search.entry("")->schedule, "c");
  EXPECT_EQ(search.entry("")->defaultUs, 0);  // its only time is of another kind
}

TEST(Lookup, TheNearestWorkloadIsOneOfAsLargeACache) {
  TuningDatabase database;
  database.put({.schedule = "small", .workload = {.batch = 1, .context = 32768, .kvHeads = 8}});
  database.put({.schedule = "large", .workload = {.batch = 32, .context = 8192, .kvHeads = 8}});
  const std::vector<CompiledSchedule> schedules = {{"usual"}, {"small"}, {"large"}};
  const auto choiceAt = [&](uint32_t batch, uint32_t context, uint32_t kvHeads) {
    const TuningQuery query{.workload = {batch, context, kvHeads}, .schedules = schedules};
    return schedules[database.lookup(query).schedule].schedule;
  };
  EXPECT_EQ(choiceAt(4, 65536, 8), "large");
  EXPECT_EQ(choiceAt(8, 2048, 8), "small");
  EXPECT_EQ(choiceAt(8, 32768, 1), "small");
}

TEST(Lookup, AVulkanEntryServesOnlyItsMakersDevices) {
  TuningDatabase database;
  database.put({.device = "AMD Radeon 8060S", .target = "vulkan-packed", .schedule = "tuned"});
  const std::vector<CompiledSchedule> schedules = {{"usual"}, {"tuned"}};
  const auto matchOn = [&](std::string_view device) {
    return database.lookup({.device = device, .target = "vulkan-packed", .schedules = schedules})
        .match;
  };
  EXPECT_EQ(matchOn("AMD Radeon RX 7900 XTX"), TuningMatch::Nearest);
  EXPECT_EQ(matchOn("NVIDIA H100"), TuningMatch::Default);
}

}  // namespace
}  // namespace kvx::autotune

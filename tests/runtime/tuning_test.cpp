// Which schedule a cache takes from a tuning database, and what it says of a bad one.
#include "abi/tuning_db.h"
#include "tests/runtime/cache_fixture.h"
#include "tests/support/process.h"

namespace kvx::runtime {
namespace {

TuningEntry entry(const char* schedule, std::uint32_t context) {
  return {.device = "Host",
          .target = "host",
          .shape = "full",
          .content = "hash",
          .schedule = schedule,
          .workload = {.context = context, .kvHeads = 2}};
}

std::string textOf(const std::vector<TuningEntry>& entries) {
  TuningDatabase database;
  for (const TuningEntry& each : entries) database.put(each);
  return database.text();
}

class Tuning : public CacheFixture {
 protected:
  // Gives the library's warning.
  std::string use(const std::string& text) {
    support::writeFile(file, text);
    EXPECT_TRUE(succeeds(loadLibrary(file.c_str())));
    EXPECT_TRUE(succeeds(createCache()));
    kvx_library_info info{sizeof info};
    EXPECT_TRUE(succeeds(kvx_library_get_info(library, &info)));
    return info.warning ? info.warning : "";
  }

  void expectChoice(std::uint32_t context, std::uint32_t tokens, kvx_tuning tuning,
                    const char* schedule, const char* reason) {
    ASSERT_TRUE(succeeds(plan({{sequenceOf(context), tokens}})));
    const kvx_stats chosen = stats();
    EXPECT_EQ(chosen.tuning, tuning) << reason;
    EXPECT_STREQ(chosen.schedule, schedule) << reason;
    EXPECT_TRUE(says(chosen.schedule_reason, reason));
  }

  ScratchFolder folder;
  const std::filesystem::path file = folder.path / kTuningFileName;
};

TEST_F(Tuning, ExactNearestAndDefault) {
  expectChoice(100, 1, KVX_TUNING_DEFAULT, "plain", "has not been tuned");
  EXPECT_EQ(use(textOf({entry("other", 100), entry("wide", 1000)})), "");
  expectChoice(100, 1, KVX_TUNING_EXACT, "other", "tuned on Host at 1x100");
  expectChoice(120, 1, KVX_TUNING_EXACT, "other", "tuned on Host at 1x100");
  expectChoice(200, 1, KVX_TUNING_NEAREST, "other", "another workload");
  expectChoice(500, 1, KVX_TUNING_NEAREST, "wide", "1x1000");
  EXPECT_EQ(stats(kWindowedLayer).tuning, KVX_TUNING_DEFAULT);
}

TEST_F(Tuning, AnotherDeviceOrAChangedKernelIsNeverExact) {
  TuningEntry elsewhere = entry("other", 100);
  elsewhere.device = "Another GPU";
  use(textOf({elsewhere}));
  expectChoice(100, 1, KVX_TUNING_NEAREST, "other", "another device");
  use(textOf({elsewhere, entry("wide", 1000)}));
  expectChoice(100, 1, KVX_TUNING_NEAREST, "wide", "tuned on Host");

  TuningEntry changed = entry("other", 100);
  changed.content = "older";
  use(textOf({changed}));
  expectChoice(100, 1, KVX_TUNING_NEAREST, "other", "the kernel has changed");
}

TEST_F(Tuning, ASimilarShapeServesUntilTheKernelHasItsOwnEntries) {
  TuningEntry borrowed = entry("other", 100);
  borrowed.shape = "similar";
  use(textOf({borrowed}));
  expectChoice(100, 1, KVX_TUNING_NEAREST, "other", "a similar shape");
  use(textOf({borrowed, entry("wide", 1000)}));
  expectChoice(100, 1, KVX_TUNING_NEAREST, "wide", "1x1000");
}

TEST_F(Tuning, OnlyCompiledSchedulesOfTheSameTargetCount) {
  TuningEntry otherTarget = entry("other", 100);
  otherTarget.target = "sm_90";
  use(textOf({entry("absent", 100), otherTarget}));
  expectChoice(100, 1, KVX_TUNING_DEFAULT, "plain", "no tuned schedule is among those available");
}

TEST_F(Tuning, LongStepsTakeWiderTilesUnlessTheyWereTimed) {
  use(textOf({entry("other", 100)}));
  expectChoice(100, 4, KVX_TUNING_DEFAULT, "wide", "fewer passes");
  TuningEntry timed = entry("other", 100);
  timed.workload.tokens = 4;
  use(textOf({timed}));
  expectChoice(100, 4, KVX_TUNING_EXACT, "other", "tokens a step 4");
}

TEST_F(Tuning, OptionsAndGraphsFixTheSchedule) {
  use(textOf({entry("other", 100), entry("wide", 1000)}));
  ASSERT_TRUE(succeeds(plan({{sequenceOf(100), 1}})));
  HostDriver::Graph graph;
  takeStep(&graph);
  driver->replay(graph);
  expectChoice(1000, 1, KVX_TUNING_NEAREST, "other", "pinned by a captured graph");

  ASSERT_TRUE(succeeds(createCache({.schedule = "plain"})));
  expectChoice(100, 1, KVX_TUNING_FORCED, "plain", "options");
}

TEST_F(Tuning, PromptsChooseAnAppendKernelUntilAGraphPinsIt) {
  const auto expectAppend = [&](std::uint32_t tokens, kvx_tuning tuning, const char* schedule) {
    ASSERT_TRUE(succeeds(plan({{sequenceOf(0), tokens}})));
    EXPECT_EQ(stats().append_tuning, tuning) << tokens;
    EXPECT_STREQ(stats().append_schedule, schedule) << tokens;
  };
  use(textOf({entry("append:other", 100), entry("other", 100)}));
  expectChoice(100, 1, KVX_TUNING_EXACT, "other", "tuned on Host");
  expectAppend(100, KVX_TUNING_EXACT, "append:other");
  expectAppend(40, KVX_TUNING_NEAREST, "append:other");
  expectAppend(1, KVX_TUNING_DEFAULT, "append:plain");
  HostDriver::Graph graph;
  takeStep(&graph);
  driver->replay(graph);
  expectAppend(100, KVX_TUNING_DEFAULT, "append:plain");

  ASSERT_TRUE(succeeds(createCache({.schedule = "append:other"})));
  expectAppend(1, KVX_TUNING_FORCED, "append:other");
}

TEST_F(Tuning, EntriesForOtherCodeAreKeptAndTheMatchingOneWins) {
  TuningEntry current = entry("other", 100);
  current.baseline = "hash";
  for (const char* content : {"hash", "changed"}) {
    TuningEntry earlier = entry("wide", 100);
    earlier.baseline = "an earlier one";
    earlier.content = content;
    for (const auto& entries : {std::vector{current, earlier}, std::vector{earlier, current}}) {
      use(textOf(entries));
      expectChoice(100, 1, KVX_TUNING_EXACT, "other", "tuned on Host");
    }
  }
}

TEST_F(Tuning, ABadFileGivesAWarningAndIsLeftAlone) {
  const std::string good = textOf({entry("other", 100)});
  std::string negative = good;
  negative.replace(negative.find("100"), 3, "-1");
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "truncated"},
      {good.substr(0, good.size() / 2), "truncated"},
      {R"({"version": 2, "entries": []})", "version 2, but this kvx reads version 1"},
      {"[]", R"(no valid "version")"},
      {R"({"version": 1})", R"(no list of "entries")"},
      {R"({"version": 1, "entries": [7]})", R"(entry 0 has no valid "device")"},
      {negative, R"(entry 0 has no valid "context")"},
      {std::string(100000, '['), "nested more than 16 deep"}};
  for (const auto& [text, cause] : cases) {
    const std::string warning = use(text);
    EXPECT_TRUE(says(warning, cause));
    EXPECT_TRUE(says(warning, file.string()));
    expectChoice(100, 1, KVX_TUNING_DEFAULT, "plain", "has not been tuned");
    EXPECT_EQ(support::readFile(file), text);
  }
}

TEST_F(Tuning, ASlipInTheJsonIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"("a": Infinity)", "line 3, column 6: 'Infinity' is not a number in JSON"},
      {R"("a": -Infinity)", "line 3, column 6: '-Infinity' is not a number in JSON"},
      {R"("a": NaN)", "line 3, column 6: 'NaN' is not a number in JSON"},
      {R"("a": True)", "line 3, column 6: 'True' is Python's"},
      {R"("a": .25)", "line 3, column 6: '.25' is not a number in JSON"},
      {R"("a": 5.)", "line 3, column 6: '5.' is not a number in JSON"},
      {R"("a": 08)", "line 3, column 6: '08' is not a number in JSON"},
      {R"("a": 128k)", "line 3, column 6: '128k' is not a number in JSON"},
      {R"("a": 0,25)", "line 3, column 8: a number has a comma"},
      {R"("a": 1e999)", "line 3, column 6: a number is too large"},
      {R"("a": 1,)", "line 4, column 1: JSON takes no comma before '}'"},
      {R"("a": 1 "b": 2)", "line 3, column 10: a comma is missing"},
      {R"('a': 1)", "line 3, column 1: JSON's strings and keys take double quotes"},
      {R"(n: 1)", "line 3, column 1: 'n' is no JSON value"},
      {R"("a": "open)", "line 3, column 11: a string has no closing quote"},
      {R"("a": "C:\kvx")", "line 3, column 9: invalid string: forbidden character after backslash"},
      {R"("a" 1)", "line 3, column 5: unexpected number literal; expected ':'"},
      {"// why", "line 3, column 1: JSON has no comments"},
      {"\u201Ca\u201D: 1", "line 3, column 1: a character that JSON has only inside strings"},
      {R"("a": 1})", "line 4, column 1: more text follows"},
      {R"("a": {"b": 1)", "truncated at line 4"},
      {"\"entries\": [\n{\"name\": \"n\",\n\"device\": 7}]",
       R"(entry 0 has no valid "device" at line 5; it must be a string)"}};
  for (const auto& [members, cause] : cases) {
    EXPECT_TRUE(says(use("{\r\n\"version\": 1,\r\n" + members + "\r\n}\r\n"), cause));
  }
}

TEST_F(Tuning, AFileAsPeopleSaveItReadsLikeACleanOne) {
  std::string text = textOf({entry("other", 100)});
  text.replace(text.find(R"("tokens": 1)"), 11, "\"tokens\": null,\r\n\"note\": \"[[\"");
  EXPECT_EQ(use("\xEF\xBB\xBF" + text), "");
  expectChoice(100, 1, KVX_TUNING_EXACT, "other", "tuned on Host");
}

TEST_F(Tuning, TheFileBesideTheLibraryIsOptionalAndANamedOneIsNot) {
  EXPECT_TRUE(fails(loadLibrary(file.c_str()), KVX_NOT_FOUND, file.string()));
  std::filesystem::copy(KVX_TEST_LIBRARIES "/good", folder.path);
  support::writeFile(file, "{");
  ASSERT_TRUE(succeeds(kvx_library_load(folder.path.c_str(), nullptr, &library)));
  kvx_library_info info{sizeof info};
  ASSERT_TRUE(succeeds(kvx_library_get_info(library, &info)));
  ASSERT_NE(info.warning, nullptr);
  EXPECT_TRUE(says(info.warning, "using the default schedules"));
}

TEST_F(Tuning, WhatIsWrittenIsReadBackAndTheLaterEntryWins) {
  TuningDatabase written;
  written.put(entry("plain", 100));
  written.put(entry("other", 100));
  written.put(entry("wide", 1000));
  support::writeFile(file, written.text());
  TuningDatabase read;
  read.put(entry("plain", 1000));
  ASSERT_EQ(read.read(file), std::nullopt);
  EXPECT_EQ(read.entries(), (std::vector{entry("other", 100), entry("wide", 1000)}));
}

}  // namespace
}  // namespace kvx::runtime

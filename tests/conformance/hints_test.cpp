// Eviction that the caller steers: hints by head and after the prompt, thresholds, and cuts at
// once.
#include <gmock/gmock.h>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

using testing::HasSubstr;

TEST(Hints, MayDifferByHead) {
  CheckedCache cache(smallEvicting("scored"));
  Sequence &alike = cache.create(), &unlike = cache.create();
  cache.append({{alike, 300}});
  cache.append({{unlike, 300}}, {.placement = {1, 3}, .hintsByHead = true});
  EXPECT_EQ(cache.read(alike)[0][0].positions, cache.read(alike)[0][1].positions);
  EXPECT_NE(cache.read(unlike)[0][0].positions, cache.read(unlike)[0][1].positions);
}

TEST(Hints, ComeAfterThePromptAndFreeMemoryAtOnce) {
  CheckedCache cache(smallEvicting("scored"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(1000, 0));
  cache.append({{sequence, 900}}, {.withHints = false});
  const std::uint64_t pages = cache.stats().pages;
  Sequence& child = cache.fork(sequence);
  cache.replaceHints(child);
  cache.setBudget(child, inTokens(100, 0));
  cache.evict(child);
  EXPECT_EQ(cache.read(child)[0][0].count(), 100);
  cache.readAll();
  cache.release(sequence);
  EXPECT_LT(cache.stats().pages, pages / 2);
  cache.step({{child, 1}});
}

TEST(Hints, NeedOneRowForEachTokenSeen) {
  CheckedCache cache(smallEvicting("scored"));
  Sequence& sequence = cache.create();
  cache.append({{sequence, 10}});
  Tensor hints(dataTypeOf(Type::F32), {9}, nullptr);
  EXPECT_EQ(kvx_sequence_set_hints(sequence.handle, 0, hints.get(), nullptr), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), HasSubstr("has 9 rows, but the sequence has seen 10"));
}

TEST(Threshold, EvictsWithinTheBudgetAndChangesAtRunTime) {
  CheckedCache cache(smallEvicting("marked"));
  Sequence& sequence = cache.create();
  cache.append({{sequence, 400}}, {.hintsByHead = true});
  const int kept = cache.read(sequence)[0][0].count();
  EXPECT_THAT(kept, testing::AllOf(testing::Gt(150), testing::Lt(350)));
  cache.step({{sequence, 1}}, {.withHints = false});
  Budget higher = inTokens(1000, 0);
  higher.threshold = 0.25;
  cache.setBudget(sequence, higher);
  cache.evict(sequence);
  EXPECT_LT(cache.read(sequence)[0][0].count(), kept);
  EXPECT_EQ(cache.read(sequence)[0][0].positions.back(), 400) << "it has no hint";
}

TEST(Threshold, IsRefusedByAPolicyThatHasNone) {
  CheckedCache cache(smallEvicting("scored"));
  const kvx_budget budget{.struct_size = sizeof budget, .heavy_tokens = 9, .threshold = 0.5};
  EXPECT_EQ(kvx_sequence_set_budget(cache.create().handle, &budget), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), HasSubstr("has no threshold"));
}

TEST(LargestAttention, IsKeptThroughPromptsAndDecoding) {
  Spec spec = shortKivi(kSmallModel);
  spec.policy = {
      .name = "peak",
      .definition = "kvx.policy @peak {\n %most = kvx.signal max_attention\n kvx.yield %most\n}\n",
      .reads = {reference::Signal::MaxAttention},
      .priority = [](const reference::Signals& s) { return s.at(reference::Signal::MaxAttention); },
      .always = true,
      .budget = {.heavyTokens = 120, .recentTokens = 8, .threshold = 0.02F},
      .hasThreshold = true};
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.append({{sequence, 200}});
  for (const int tokens : {1, 1, 5, 1}) cache.step({{sequence, tokens}});
  EXPECT_LE(cache.read(sequence)[0][0].count(), 128);
}

TEST(FirstKeys, AreReplacedInTheRingAndOnceFlushed) {
  for (const int length : {10, 150}) {
    const Spec spec = smallEvicting("streaming");
    CheckedCache cache(spec);
    Sequence& sequence = cache.create();
    cache.append({{sequence, length}});
    Contents wanted = cache.read(sequence);
    const int dim = kSmallModel.keyDim;
    Tensor keys(dataTypeOf(Type::F16), {3, 2, dim}, nullptr);
    std::vector<float> cells;
    for (int row = 0; row < 3 * 2; ++row) {
      cells.insert(cells.end(), dim, static_cast<float>(row));
      std::fill_n(wanted[0][row % 2].keys.cells.begin() + row / 2L * dim, dim, row);
    }
    keys.upload(cells);
    must(kvx_sequence_set_first_keys(sequence.handle, 0, keys.get(), nullptr));
    sequence.isRewound = true;
    sequence.held.reset();
    EXPECT_TRUE(cache.read(sequence) == wanted) << length;
    cache.step({{sequence, 1}});

    Tensor tooMany(dataTypeOf(Type::F16), {5, 2, dim}, nullptr);
    EXPECT_EQ(kvx_sequence_set_first_keys(sequence.handle, 0, tooMany.get(), nullptr),
              KVX_INVALID_ARGUMENT);
  }
}

}  // namespace
}  // namespace kvx::conformance

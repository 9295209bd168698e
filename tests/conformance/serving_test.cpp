// What an engine does with sequences: batches them, forks them, drops from them.
#include <array>
#include <future>

#include "tests/conformance/cuda_stream.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

// Between them: both kinds of residual and none, and groups of tokens, channels and both.
std::vector<Named<Spec>> residualKinds() {
  std::vector<Named<Spec>> specs;
  for (const char* name : {"kivi", "kvcachex", "q4_0", "f16"}) {
    specs.push_back({name, preset(name)});
  }
  Spec windowed = shortKivi();
  windowed.layers[0].window = 70;
  specs.push_back({"windowed", windowed});
  return specs;
}

class Serving : public testing::TestWithParam<Named<Spec>> {
 protected:
  static CheckedCache newCache() {
    return CheckedCache(GetParam().value, {.kv_heads = static_cast<std::uint32_t>(sized(1, 2))});
  }
  static int lengthBeforeFlush() { return beforeFlush(GetParam().value.layers[0], 190); }
};

TEST_P(Serving, ChunkingChangesNothing) {
  const auto after = [](const std::function<void(CheckedCache&, Sequence&)>& calls) {
    CheckedCache cache = newCache();
    Sequence& sequence = cache.create();
    calls(cache, sequence);
    return cache.read(sequence);
  };
  const Contents whole = after([](auto& cache, auto& s) { cache.append({{s, 300}}); });
  EXPECT_TRUE(whole == after([](auto& cache, auto& s) { cache.stepUnchecked({{s, 1}}, 300); }));
  EXPECT_TRUE(whole == after([](auto& cache, auto& s) {
                cache.step({{s, 7}});
                cache.append({{s, 293}});
              }));
}

TEST_P(Serving, RaggedBatchesWithJoinsAndLeaves) {
  CheckedCache cache = newCache();
  Sequence &a = cache.create(), &b = cache.create(), &c = cache.create(), &d = cache.create();
  cache.step({{a, 0}, {b, 1}, {c, 33}, {d, 129}});
  cache.step({{a, 0}, {b, 1}, {c, 1}, {d, 1}}, {.spareRows = 1});
  EXPECT_EQ(cache.read(a)[0][0].count(), 0);
  cache.release(d);
  Sequence& late = cache.create();  // it takes over what `d` had
  cache.step({{late, 5}, {c, 2}, {a, 1}});
  cache.step({{a, 0}}, {.spareRows = 1});
  cache.step({{b, 1}, {late, 1}});
  cache.readAll();
}

TEST_P(Serving, BeamsAreReordered) {
  CheckedCache cache = newCache();
  std::array beams = {&cache.create(), &cache.create(), &cache.create()};
  const auto each = [&](int tokens) {
    return Batch{{*beams[0], tokens}, {*beams[1], tokens}, {*beams[2], tokens}};
  };
  cache.append(each(200));
  for (int round = 0; round < 2; ++round) {
    const std::array next = {&cache.fork(*beams[2]), &cache.fork(*beams[2]),
                             &cache.fork(*beams[0])};
    for (Sequence* beam : std::exchange(beams, next)) cache.release(*beam);
    cache.step(each(1));
    cache.append(each(60));
  }
  cache.readAll();
}

TEST_P(Serving, RejectedDraftsLeaveNoTrace) {
  CheckedCache cache = newCache();
  Sequence& drafted = cache.create();
  cache.append({{drafted, lengthBeforeFlush() - 1}});
  Sequence& careful = cache.fork(drafted);
  careful.seed = drafted.seed;
  cache.step({{drafted, 5}, {careful, 1}});
  cache.drop(drafted, 4);
  EXPECT_TRUE(cache.read(drafted) == cache.read(careful));
  cache.step({{drafted, 5}});
  cache.read(drafted);
}

TEST_P(Serving, DropsReachMaxDropAndNoFurther) {
  CheckedCache cache = newCache();
  Sequence& sequence = cache.create();
  cache.append({{sequence, lengthBeforeFlush() + 1}});
  cache.drop(sequence, 10);
  cache.step({{sequence, 1}});
  cache.drop(sequence, 7);
  EXPECT_EQ(kvx_sequence_drop(sequence.handle, 1, nullptr), KVX_INVALID_ARGUMENT);
  cache.step({{sequence, 20}});

  Sequence& brief = cache.create();
  cache.append({{brief, 3}});
  cache.drop(brief, 3);
  cache.step({{brief, 1}});
  cache.readAll();
}

TEST_P(Serving, AChildLeavesItsParentAsItWas) {
  CheckedCache cache = newCache();
  Sequence& parent = cache.create();
  cache.append({{parent, 150}});
  const Contents before = cache.read(parent);
  const std::uint64_t pages = cache.stats().pages;
  Sequence& child = cache.fork(parent);
  EXPECT_EQ(cache.stats().pages, pages) << "a fork copies no page";
  cache.drop(child, 16);
  cache.append({{child, 170}});
  cache.step({{child, 1}});
  cache.readAll();
  EXPECT_TRUE(cache.read(parent) == before);

  Sequence& orphan = cache.fork(parent);
  cache.release(parent);
  cache.append({{cache.create(), 200}});
  cache.step({{orphan, 1}, {child, 1}});
}

TEST_P(Serving, OneSequenceCannotAffectAnother) {
  const auto second = [](float factor) {
    CheckedCache cache(GetParam().value, {.kv_heads = 1, .blocks = 1});
    Sequence& first = cache.create([=](const Cell& cell) { return factor * ordinary(cell); });
    Sequence& other = cache.create();
    cache.append({{first, 17}, {other, 200}});
    const Batch batch = {{first, 1}, {other, 1}};
    std::vector<StepTensors> tensors = cache.tensorsFor(batch);
    cache.feed(batch, tensors);
    must(cache.plan(batch));
    cache.launch(tensors);
    const std::vector<float> out = cache.download(batch, tensors).out;
    return std::pair(std::vector(out.begin() + std::ssize(out) / 2, out.end()), cache.read(other));
  };
  const auto usual = second(1);
  for (const float factor : {1000.0F, INFINITY, NAN}) {
    EXPECT_TRUE(second(factor) == usual) << factor;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Serving, testing::ValuesIn(residualKinds()), kByName);

TEST(ShortPrompt, ReadsBackBitForBit) {
  CheckedCache cache(preset("kivi"));
  for (const int tokens : {1, 5, 127}) {
    Sequence& sequence = cache.create();
    cache.append({{sequence, tokens}});
    EXPECT_TRUE(cache.read(sequence) == sequence.originals) << tokens;
  }
}

TEST(LongStep, AttendsOverPagesAndItsOwnTokens) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 100}});
  cache.step({{sequence, sized(150, 1100)}});
  cache.step({{sequence, 1}});
}

TEST(LargeBatch, HasMoreStreamsThanBlocks) {
  CheckedCache cache(shortKivi());
  Batch prompts, decode;
  for (int i = 0; i < sized(12, 150); ++i) {
    Sequence& sequence = cache.create();
    prompts.push_back({sequence, i == 5 ? sized(600, 20000) : i * 37 % 200});
    decode.push_back({sequence, i % 7 == 3 ? 4 : 1});
  }
  cache.append(prompts);
  cache.step(decode);
  cache.readAll();
}

TEST(OneProcess, CachesOfSeveralLibrariesTakeTurns) {
  const auto stream = newStream();
  std::array caches = {CheckedCache(shortKivi()), CheckedCache(preset("q4_0"), {}, stream.get()),
                       CheckedCache(shortKivi({.keyDim = 64})), CheckedCache(shortKivi())};
  std::vector<Sequence*> sequences;
  sequences.reserve(caches.size());
  for (CheckedCache& cache : caches) sequences.push_back(&cache.create());
  for (std::size_t i = 0; i < caches.size(); ++i) caches[i].append({{*sequences[i], 95}});
  for (std::size_t turn = 0; turn < 2 * caches.size(); ++turn) {
    const std::size_t i = turn % caches.size();
    caches[i].step({{*sequences[i], 1}});
  }
}

TEST(OneProcess, ThreadsShareADeviceAndLibraries) {
  std::vector<std::future<void>> threads;
  for (const Spec& spec : {shortKivi(), shortKivi(), preset("q4_0"), preset("f16")}) {
    threads.push_back(std::async(std::launch::async, [spec] {
      const auto stream = newStream();
      CheckedCache cache(spec, {.kv_heads = 1}, stream.get());
      Sequence& sequence = cache.create();
      cache.append({{sequence, sized(90, 2000)}});
      for (int step = 0; step < sized(8, 24); ++step) cache.step({{sequence, 1 + step % 2}});
    }));
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace
}  // namespace kvx::conformance

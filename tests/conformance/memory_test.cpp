// The pool: whose memory it is, how much it takes, and what happens when there is no more.
#include <gmock/gmock.h>

#include "tests/conformance/callers_memory.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

TEST(CallersMemory, GarbageInUnusedSlotsChangesNoBit) {
  for (const Spec& spec : {preset("kivi"), shortKivi(), shortKivi({.keyDim = 100}), preset("f16"),
                           preset("q4_1"), preset("fp8"), preset("kvcachex"), preset("nf4")}) {
    const auto run = [&](std::uint8_t fill) {
      const CallersMemory memory(fill);
      CheckedCache cache(spec, {.kv_heads = 1, .allocator = memory.allocator(), .splits = 2});
      Sequence &brief = cache.create(), &longer = cache.create();
      cache.append({{brief, 32}, {longer, 161}});
      return cache.step({{brief, 1}, {longer, 2}});
    };
    // As 16-bit numbers these are NaN, and near the largest finite f16.
    const Output zeroed = run(0);
    EXPECT_TRUE(run(0xff) == zeroed && run(0x7b) == zeroed) << describe(spec);
  }
}

TEST(CallersMemory, HoldsTheWholeCacheAndIsGivenBack) {
  const CallersMemory memory;
  {
    CheckedCache cache(shortKivi(), {.allocator = memory.allocator()});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 200}});
    cache.step({{sequence, 1}});
    EXPECT_EQ(memory.lentBytes(), cache.stats().reserved_bytes);
  }
  EXPECT_EQ(memory.lentBytes(), 0U);
}

TEST(Slabs, SmallOnesGiveTheSameResult) {
  const auto run = [](const kvx_cache_options& options) {
    CheckedCache cache(preset("f16"), options);
    Sequence& sequence = cache.create();
    cache.append({{sequence, sized(2100, 8200)}});
    EXPECT_GT(cache.stats().page_bytes, 2 * kMiB);
    return cache.step({{sequence, 1}});
  };
  const CallersMemory memory;
  EXPECT_TRUE(run({.slab_bytes = kMiB, .allocator = memory.allocator()}) == run({}));
  EXPECT_LE(memory.largestRequest(), kMiB);
}

auto usageOf(const CheckedCache& cache) {
  const kvx_stats stats = cache.stats();
  return std::tuple(stats.sequences, stats.pages, stats.ring_bytes, stats.reserved_bytes);
}

// The plan that fails would have copied a shared page and started a sequence. The one before it
// still runs afterwards.
void expectAPoolIsFullToChangeNothing(CheckedCache& cache,
                                      const std::function<void(bool)>& setFull) {
  Sequence &parent = cache.create(), &fresh = cache.create();
  cache.append({{parent, 100}});
  Sequence& child = cache.fork(parent);
  const Batch batch = {{parent, 1}};
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  cache.check(batch, tensors, [&] {
    must(cache.plan(batch));
    const auto before = usageOf(cache);
    setFull(true);
    EXPECT_EQ(cache.plan({{child, 1}, {fresh, 40000}}, 1, Action::Append), KVX_OUT_OF_MEMORY);
    EXPECT_THAT(kvx_last_error(), testing::HasSubstr("the pool is full"));
    setFull(false);
    EXPECT_EQ(usageOf(cache), before);
    EXPECT_EQ(kvx_sequence_length(child.handle), 100U);
    EXPECT_EQ(kvx_sequence_length(fresh.handle), 0U);
    cache.launch(tensors);
  });
  cache.step({{child, 1}, {fresh, 3}, {parent, 1}});
  cache.readAll();
}

TEST(PoolIsFull, AtMaxBytes) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1, .max_bytes = kMiB});
  expectAPoolIsFullToChangeNothing(cache, [](bool) {});
}

TEST(PoolIsFull, WhenTheCallersAllocatorRefuses) {
  CallersMemory memory;
  CheckedCache cache(shortKivi(), {.kv_heads = 1, .allocator = memory.allocator()});
  expectAPoolIsFullToChangeNothing(cache, [&](bool full) { memory.refuseMore(full); });
}

TEST(PoolIsFull, HasRoomAgainAfterARelease) {
  CheckedCache cache(preset("f16"), {.kv_heads = 1, .max_bytes = kMiB / 4});
  Sequence &first = cache.create(), &second = cache.create();
  cache.append({{first, 300}});
  EXPECT_EQ(cache.plan({{second, 300}}), KVX_OUT_OF_MEMORY);
  cache.release(first);
  cache.append({{second, 300}});
  cache.step({{second, 1}});
}

TEST(Window, OldPagesAreFreed) {
  Spec spec = shortKivi();
  spec.layers[0].window = 100;
  // The tokens alone would take 96 bytes each, twice this.
  CheckedCache cache(spec, {.kv_heads = 1, .max_bytes = 96 << 10});
  Sequence& sequence = cache.create();
  while (sequence.length < 2048) {
    cache.append({{sequence, 123}});
    cache.step({{sequence, 1}});
    cache.drop(sequence, 16);
    cache.step({{sequence, 2}});
  }
  constexpr int kReachable = 100 + 16, kPageTokens = 64;
  EXPECT_LE(cache.stats().page_bytes, (kReachable + 2 * kPageTokens) * 96);
}

TEST(Window, ALongPromptTakesOnlyTheWindowsPages) {
  Spec spec = shortKivi();
  spec.layers[0].window = 100;
  CheckedCache cache(spec, {.kv_heads = 1, .max_bytes = 96 << 10});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 3000}});
  cache.step({{sequence, 1}});
}

TEST(BytesHeld, Llama2At4096Tokens) {
  Spec spec = preset("kivi", {.qHeads = 32, .kvHeads = 32});
  spec.layers.resize(32, spec.layers[0]);
  CheckedCache cache(spec);
  must(cache.plan({{cache.create(), 4096}}, 1, Action::Append));
  const kvx_stats stats = cache.stats();
  // 128 tokens of residual and 16 to drop, in 16 bits, and a header a stream.
  constexpr std::uint64_t kRings = 32 * 32 * ((128 + 16) * 512 + 128);
  EXPECT_EQ(stats.page_bytes, 384 * kMiB);
  EXPECT_LE(stats.ring_bytes, kRings);
  EXPECT_LE(stats.reserved_bytes, (384 * kMiB + kRings) * 21 / 20);
}

TEST(BytesHeld, EveryWidthIsReallyPacked) {
  for (int bits = 1; bits <= 8; ++bits) {
    CheckedCache cache({{kivi(bits, 32)}}, {.kv_heads = 1});
    must(cache.plan({{cache.create(), 1024}}, 1, Action::Append));
    const int bitsWithScaleAndOffset = bits + 1;
    EXPECT_EQ(cache.stats().page_bytes, 1024 * 256 * bitsWithScaleAndOffset / 8) << bits;
  }
}

// The key at `position` outweighs millions of others. Its value is 7, and theirs are -1.
Data dominantKeyAt(int position) {
  return [=](const Cell& cell) {
    return cell.position == position ? cell.pick(1, 6, 7) : cell.pick(1, 0, -1);
  };
}

bool gpuIsTooSmall(kvx_status status) { return status == KVX_OUT_OF_MEMORY && !environment.onCpu; }

// The first sequence's pages are reserved and never touched, so this needs no real memory on a CPU.
TEST(Over4GiB, PagesAtTheFarEndOfThePool) {
  CheckedCache cache(preset("kivi"), {.slab_bytes = 8 * kGiB});
  Sequence &ballast = cache.create(), &sequence = cache.create(dominantKeyAt(250));
  const kvx_status status = cache.plan({{ballast, 23'000'000}, {sequence, 400}}, 1, Action::Append);
  if (gpuIsTooSmall(status)) GTEST_SKIP() << kvx_last_error();
  must(status);
  ASSERT_GT(cache.stats().page_bytes, 4 * kGiB + 64 * kMiB);
  cache.append({{sequence, 400}});
  EXPECT_THAT(cache.step({{sequence, 1}}).out, testing::Each(7.0F));
}

// Too long for the reference: every token but one is the same row, given with a stride of 0.
TEST(Over4GiB, OneSequenceThatFillsThePool) {
  if (environment.onCpu) GTEST_SKIP() << "it attends over 46 million tokens, which needs a GPU";
  constexpr int kChunk = 1'000'000;
  CheckedCache cache(preset("kivi"), {.slab_bytes = 8 * kGiB});
  Sequence& sequence = cache.create(dominantKeyAt(250));
  std::vector<StepTensors> row = cache.tensorsFor({{sequence, 1}});
  cache.feed({{sequence, 1}}, row);
  DLTensor k = *row[0].k.get(), v = *row[0].v.get();
  std::int64_t shape[] = {kChunk, 2, 128}, strides[] = {0, 128, 1};
  k.shape = v.shape = shape;
  k.strides = v.strides = strides;
  const kvx_step repeated = {.struct_size = sizeof repeated, .k = &k, .v = &v};
  constexpr int kChunks = 23;
  const kvx_status status = cache.plan({{sequence, kChunk}}, kChunks, Action::Append);
  if (gpuIsTooSmall(status)) GTEST_SKIP() << kvx_last_error();
  must(status);
  for (int i = 0; i < kChunks; ++i) must(kvx_cache_append(cache.handle(), &repeated, nullptr));
  ASSERT_GT(cache.stats().page_bytes, 4 * kGiB + 64 * kMiB);

  cache.append({{sequence, 500}});
  cache.feed({{sequence, 1}}, row);
  must(cache.plan({{sequence, 1}}));
  cache.launch(row);
  EXPECT_THAT(cache.download({{sequence, 1}}, row).out, testing::Each(7.0F));
}

}  // namespace
}  // namespace kvx::conformance

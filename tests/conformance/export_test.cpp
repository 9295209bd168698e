// Sequences that go to host memory and come back.
#include <gmock/gmock.h>

#include <bit>
#include <cstring>

#include "tests/conformance/exercise.h"
#include "tests/reference/random.h"

namespace kvx::conformance {
namespace {

using testing::HasSubstr;

Spec withAWindow() {
  Spec spec = {{kivi(2, 32), kivi(2, 32)}};
  spec.layers[1].window = 70;
  return spec;
}

std::string refusalOf(CheckedCache& cache, std::span<const std::byte> data, kvx_status status) {
  const std::uint64_t sequences = cache.stats().sequences;
  kvx_sequence* sequence = nullptr;
  EXPECT_EQ(kvx_sequence_import(cache.handle(), data.data(), data.size(), nullptr, &sequence),
            status);
  const std::string message = kvx_last_error();
  EXPECT_EQ(cache.stats().sequences, sequences);
  return message;
}

constexpr std::size_t kChecksumAt = 24, kContentsAt = 32;

void reseal(std::span<std::byte> data) {
  std::uint64_t sum = 0;
  for (std::size_t at = kContentsAt; at <= data.size(); at += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, data.data() + at, std::min(sizeof word, data.size() - at));
    sum = std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  std::memcpy(&data[kChecksumAt], &sum, sizeof sum);
}

// The sequences then go on side by side, each in a cache of its own.
void expectSameFuture(const Spec& spec) {
  CheckedCache first(spec), second(spec);
  Sequence& original = first.create();
  if (spec.policy && !spec.policy->hasThreshold) first.setBudget(original, inTokens(150, 30, 2));
  first.append({{original, 330}});
  first.step({{original, 1}});
  const std::vector<std::byte> data = first.exportOf(original);
  const kvx_stats held = first.stats();
  EXPECT_LT(data.size(),
            1.1 * static_cast<double>(held.page_bytes + held.ring_bytes + held.ledger_bytes));
  Sequence& copy = second.import(data, original);
  for (const int tokens : {1, 40, 1}) {
    EXPECT_TRUE(first.step({{original, tokens}}) == second.step({{copy, tokens}}));
  }
  EXPECT_TRUE(first.read(original) == second.read(copy));
}

TEST(Export, GoesOnWithTheSameBits) {
  expectSameFuture(preset("kvx"));
  expectSameFuture(withAWindow());
  expectSameFuture(smallEvicting("h2o"));
}

class Exported : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Exported, GoesOnWithTheSameBits) { expectSameFuture(GetParam().value); }

INSTANTIATE_TEST_SUITE_P(Policy, Exported, testing::ValuesIn(underEachPolicy()), kByName);

TEST(Export, KeepsAnEmptySequenceAndAPromptInProgress) {
  CheckedCache cache(smallEvicting("snapkv"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(50, 32));
  cache.setPromptLength(sequence, 200);
  cache.moveThroughHost(sequence);
  cache.append({{sequence, 120}});
  cache.moveThroughHost(sequence);
  cache.append({{sequence, 80}});
  EXPECT_EQ(cache.read(sequence)[0][0].count(), 82);
}

TEST(Export, HoldsNothingOfThePoolsEarlierSequences) {
  for (const Spec& spec : {preset("kvx"), smallEvicting("h2o")}) {
    const auto exportAfter = [&](float size) {
      CheckedCache cache(spec);
      Sequence& earlier = cache.create([=](const Cell& cell) { return ordinary(cell) * size; });
      cache.append({{earlier, 500}});
      cache.release(earlier);
      Sequence& sequence = cache.create();
      cache.append({{sequence, 20}});
      std::vector<std::byte> data = cache.exportOf(sequence);
      cache.append({{sequence, 130}});
      return std::pair(std::move(data), cache.exportOf(sequence));
    };
    EXPECT_TRUE(exportAfter(1) == exportAfter(-3));
  }
}

TEST(Export, IsRefusedByAnUnlikeCache) {
  CheckedCache cache(shortKivi());
  Sequence& sequence = cache.create();
  cache.append({{sequence, 100}});
  const std::vector<std::byte> data = cache.exportOf(sequence);
  const auto refusal = [&](const Spec& spec, const kvx_cache_options& options = {}) {
    CheckedCache other(spec, options);
    return refusalOf(other, data, KVX_INCOMPATIBLE);
  };
  EXPECT_THAT(refusal(shortKivi(), {.max_drop = 4}), HasSubstr("max_drop was 16, and is 4 here"));
  EXPECT_THAT(refusal(shortKivi(), {.kv_heads = 1}), HasSubstr("was 2 KV heads"));
  EXPECT_THAT(refusal(preset("kvx")), HasSubstr("the bits of layer 0 was 2 and 2"));
  EXPECT_THAT(refusal(preset("kivi")), HasSubstr("the hash of the layout"));
  EXPECT_THAT(refusal(withAWindow()), HasSubstr("the number of layers was 1"));
  EXPECT_THAT(refusal(smallEvicting("h2o")), HasSubstr("the policy was none, and is h2o"));
}

TEST(Export, IsRefusedWhenTruncatedOrDamaged) {
  CheckedCache cache(shortKivi());
  Sequence& sequence = cache.create();
  cache.append({{sequence, 100}});
  const std::vector<std::byte> data = cache.exportOf(sequence);
  for (const std::size_t bytes : {std::size_t{0}, std::size_t{20}, data.size() - 1}) {
    EXPECT_THAT(refusalOf(cache, std::span(data).first(bytes), KVX_INVALID_ARGUMENT),
                HasSubstr("truncated"));
  }
  const auto flipped = [&](std::size_t at, kvx_status status = KVX_INVALID_ARGUMENT) {
    std::vector<std::byte> changed = data;
    changed[at] ^= std::byte{2};
    return refusalOf(cache, changed, status);
  };
  EXPECT_THAT(flipped(0), HasSubstr("not an exported kvx sequence"));
  EXPECT_THAT(flipped(8, KVX_INCOMPATIBLE), HasSubstr("has version 3"));
  EXPECT_THAT(flipped(data.size() - 1), HasSubstr("checksum"));

  std::vector<std::byte> small(data.size() - 1);
  std::size_t bytes = 0;
  EXPECT_EQ(kvx_sequence_export(sequence.handle, small.data(), small.size(), nullptr, &bytes),
            KVX_INVALID_ARGUMENT);
}

// Its checksum is made right again, so only the checks of its counts protect the kernels. A stray
// access faults on the emulator, and most surely under AddressSanitizer.
TEST(Export, WithAnyCountChangedIsRefusedOrHarmless) {
  reference::Random random(environment.firstSeed);
  for (const Spec& spec :
       {withAWindow(), smallEvicting("h2o"), withEnoughLayers(smallEvicting("kvcachex"))}) {
    CheckedCache cache(spec);
    Sequence& sequence = cache.create();
    if (spec.policy) cache.setBudget(sequence, inTokens(100, 40));
    cache.append({{sequence, 200}});
    cache.step({{sequence, 1}});
    const std::vector<std::byte> data = cache.exportOf(sequence);
    int refused = 0, accepted = 0;
    for (int trial = 0; trial < 1500; ++trial) {
      std::vector<std::byte> changed = data;
      std::byte* at = &changed[random.between(32, 900)];
      std::uint32_t word = 0;
      std::memcpy(&word, at, sizeof word);
      word =
          random.among({0U, word + 1, word - 1, word + 32, word - 32, word * 2, ~word, 1U << 30});
      std::memcpy(at, &word, sizeof word);
      reseal(changed);
      Sequence forged = sequence;
      if (kvx_sequence_import(cache.handle(), changed.data(), changed.size(), nullptr,
                              &forged.handle)) {
        ++refused;
        continue;
      }
      if (changed != data && ++accepted <= sized(25, 100)) {
        forged.evictor.reset();
        if (cache.tryDrop(forged, 1) != KVX_OK)
          must(kvx_sequence_rewind(forged.handle, 2, nullptr));
        std::vector<StepTensors> tensors = cache.tensorsFor({{forged, 2}});
        cache.feed({{forged, 2}}, tensors);
        if (cache.plan({{forged, 2}}) == KVX_OK) cache.launch(tensors);
        must(kvx_device_wait(device(), nullptr));
      }
      kvx_sequence_release(forged.handle);
    }
    EXPECT_GT(refused, 500);
    EXPECT_GT(accepted, 0);
    cache.readAll();
  }
}

}  // namespace
}  // namespace kvx::conformance

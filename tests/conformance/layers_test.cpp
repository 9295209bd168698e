// Models whose layers are unlike: other heads, very wide ones, latents, chunks and shared caches.
#include <gmock/gmock.h>

#include "tests/conformance/checked_engine.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

Spec chunked(Spec spec, int chunk) {
  spec.preset.clear();
  spec.layers.back().window = chunk;
  spec.layers.back().isChunked = true;
  return spec;
}

// As in a hybrid, every other layer has no cache.
Spec unlikeLayers() {
  Spec spec = shortKivi(kSmallModel);
  spec.layers.push_back(kivi(2, 32));
  spec.unlike[1] = {.qHeads = 3, .kvHeads = 1, .keyDim = 48, .valueDim = 32, .sinks = true};
  spec.period = 2;
  return spec;
}

TEST(UnlikeLayers, EachHasItsOwnHeads) { exercise(unlikeLayers()); }

TEST(UnlikeLayers, ALedgerHasRoomForTheMostQueryHeads) {
  for (const char* policy : {"h2o", "kvcachex"}) {
    Spec spec = evicting(shortKivi(kSmallModel), policy);
    spec.layers.push_back(Layer(spec.layers[0]));
    spec.unlike[1] = {.qHeads = 12, .kvHeads = 2, .keyDim = 32};
    CheckedCache cache(spec);
    Sequence& sequence = cache.create();
    cache.setBudget(sequence, inTokens(60, 20));
    for (const int tokens : {120, 1, 1, 30}) cache.step({{sequence, tokens}});
  }
}

TEST(UnlikeLayers, AreDescribedByTheModelsNumbers) {
  const auto library = libraryFor(unlikeLayers());
  std::vector<std::array<std::uint32_t, 5>> layers;
  for (std::uint32_t layer = 0; layer < 4; ++layer) {
    kvx_layer_info info{.struct_size = sizeof info};
    must(kvx_library_get_layer_info(library.get(), layer, &info));
    layers.push_back({info.q_heads, info.kv_heads, info.key_dim, info.value_dim, info.has_sinks});
  }
  EXPECT_EQ(layers, (decltype(layers){{}, {4, 2, 64, 64, 0}, {}, {3, 1, 48, 32, 1}}));
}

TEST(Chunks, StepsAndDropsCrossTheirEnds) {
  CheckedCache cache(chunked(shortKivi(kSmallModel), 150));
  Sequence &a = cache.create(), &b = cache.create();
  cache.append({{a, 298}, {b, 140}});
  for (int step = 0; step < 4; ++step) cache.step({{a, 1}, {b, 3}});
  cache.drop(a, 5);
  cache.step({{a, 1}, {b, 160}});
  cache.step({{a, 9}, {b, 1}});
  cache.readAll();
}

TEST(Chunks, FinishedOnesAreFreed) {
  CheckedCache cache(chunked(shortKivi(kSmallModel), 512), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 512}});
  must(kvx_device_wait(device(), nullptr));
  const std::uint64_t whole = cache.stats().pages;
  cache.append({{sequence, 70}});
  cache.step({{sequence, 1}});
  EXPECT_GE(whole, 8);
  EXPECT_LE(cache.stats().pages, 1);
}

TEST(Chunks, KeepTheirEndsWhenAPolicyRemovesTheSlotsBefore) {
  Spec spec = chunked(evicting(shortKivi(kSmallModel), "streaming"), 50);
  spec.policy->simulates = true;
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(0, 60));
  cache.append({{sequence, 420}});
  for (const int tokens : {1, 1, 40, 1}) cache.step({{sequence, tokens}});
}

TEST(Chunks, WorkOnAnEnginesPool) {
  CheckedEngine engine(chunked(shortKivi(kSmallModel), 150), {.blocks = 5, .maxLength = 500});
  Request &a = engine.create(), &b = engine.create();
  engine.step({{a, 299}, {b, 5}});
  engine.step({{a, 1}, {b, 170}});
  engine.step({{a, 1}, {b, 1}});
}

// Each step flushes, or comes just before one that does.
TEST(SharedCache, AttendingAloneStoresNothing) {
  CheckedCache cache(shortKivi(kSmallModel), {.splits = 3});
  Sequence &a = cache.create(), &b = cache.create();
  cache.append({{a, 254}});
  for (const int tokens : {1, 1, 70}) cache.step({{a, tokens}, {b, 2}}, {.attendsFirst = true});
  cache.readAll();
}

TEST(SharedCache, APolicySeesOnlyTheStep) {
  CheckedCache cache(smallEvicting("h2o"));
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(60, 20));
  for (const int tokens : {100, 1, 1}) cache.step({{sequence, tokens}}, {.attendsFirst = true});
}

class Heads : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Heads, MatchTheReference) {
  const Spec& spec = GetParam().value;
  if (!spec.policy) return exercise(spec);
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(300, 20));
  cache.append({{sequence, 420}});
  cache.step({{sequence, 20}});
  cache.setBudget(sequence, inTokens(40, 10));
  for (int step = 0; step < 2; ++step) cache.step({{sequence, 1}});
}

std::vector<Named<Spec>> wideHeads() {
  const auto of = [](int dim, Type type = Type::F16) {
    return Model{.qHeads = 2, .kvHeads = 1, .keyDim = dim, .type = type};
  };
  Spec manyOffsets = shortKivi(of(512));
  manyOffsets.layers[0].values.groupChannels = 16;
  return {
      {"kivi_512_in_groups_of_16", manyOffsets},
      {"kvx_512", preset("kvx", {.qHeads = 8, .kvHeads = 1, .keyDim = 512, .type = Type::BF16})},
      {"kivi_512", shortKivi(of(512))},
      {"f16_512", preset("f16", of(512))},
      {"nvfp4_320", preset("nvfp4", of(320))},
      {"exl2_q4_300", preset("exl2-q4", of(300))},
      {"kivi_h2o_512", evicting(shortKivi(of(512)), "h2o")},
      {"kvx_h2o_512", evicting(preset("kvx", of(512)), "h2o")},
      {"kvx_h2o_256", evicting(preset("kvx", of(256)), "h2o")}};
}

INSTANTIATE_TEST_SUITE_P(Wide, Heads, testing::ValuesIn(wideHeads()), kByName);

Model latent(int latentDim, int positionalDim, Type type = Type::F16) {
  return {.qHeads = 3,
          .kvHeads = 1,
          .keyDim = positionalDim,
          .valueDim = latentDim,
          .type = type,
          .latent = true};
}

std::vector<Named<Spec>> latentHeads() {
  Spec mixed = shortKivi(latent(64, 32));
  mixed.layers.front().keys = {};
  return {{"kvx_512_64", preset("kvx", latent(512, 64, Type::BF16))},
          {"f16_100_24", preset("f16", latent(100, 24))},
          {"exl2_q4_128_16", preset("exl2-q4", latent(128, 16))},
          {"exact_positions", mixed},
          {"streaming", evicting(preset("kvx", latent(64, 16)), "streaming")}};
}

INSTANTIATE_TEST_SUITE_P(Latent, Heads, testing::ValuesIn(latentHeads()), kByName);

// Rounding a latent or its query to fp16 would move such logits by more than the bound.
TEST(Latent, LargeLogitsKeepTheirDigits) {
  for (const Spec& spec : {shortKivi(latent(64, 32)), preset("exl2-q4", latent(128, 16))}) {
    CheckedCache cache(spec);
    Sequence& sequence =
        cache.create([](const Cell& cell) { return ordinary(cell) * cell.pick(1, 1, 100); });
    cache.append({{sequence, 300}});
    cache.step({{sequence, 4}});
  }
}

TEST(Latent, DitheringDoesNotReachTheLogits) {
  for (const Type type : {Type::F16, Type::BF16}) {
    CheckedCache cache({{{{}, unscaledSigns()}}, latent(64, 32, type)});
    Sequence& sequence =
        cache.create([](const Cell& cell) { return cell.noise() * cell.pick(40, 0.1F, 1); });
    cache.append({{sequence, 300}});
    cache.step({{sequence, 4}});
  }
}

TEST(Latent, WorksOnAnEnginesPool) {
  CheckedEngine engine(shortKivi(latent(64, 32)), {.blocks = 5, .maxLength = 500});
  Request &a = engine.create(), &b = engine.create();
  engine.step({{a, 150}, {b, 5}});
  engine.step({{a, 1}, {b, 30}});
}

}  // namespace
}  // namespace kvx::conformance

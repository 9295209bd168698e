// The paged API, as a serving engine uses it.
#include <gmock/gmock.h>

#include "tests/conformance/checked_engine.h"
#include "tests/conformance/cuda_stream.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

using testing::HasSubstr;

// The house preset in the form that needs only a ring.
Spec houseInBlocks(const Model& model = kSmallModel) {
  Spec spec = preset("kvx", model);
  spec.preset.clear();
  Layer& layer = spec.layers.front();
  layer.keys.residual.block = layer.values.residual.block = true;
  layer.keys.exactFirst = 1;
  return spec;
}

void serveOneOfEach(const Spec& spec, EngineOptions options = {}) {
  CheckedEngine engine(spec, options);
  Request &a = engine.create(), &b = engine.create();
  engine.step({{a, 70}, {b, 3}});
  engine.step({{a, 184}, {b, 0}});
  engine.step({{b, 1}, {a, 5}});
  engine.rewind(a, 4);
  engine.step({{a, 1}, {b, 1}});
  engine.step({{a, 1}, {b, 1}});
  if (!engine.canShare()) return;
  Request& c = engine.share(a, a.length / engine.blockTokens());
  engine.step({{c, 2}, {a, 1}});
}

TEST(Paged, ChunksDraftsAndSharedPrefixes) { serveOneOfEach(houseInBlocks()); }
TEST(Paged, ASlidingResidualInARing) { serveOneOfEach(shortKivi(kSmallModel)); }
TEST(Paged, ASlidingResidualKeptByPosition) {
  serveOneOfEach(shortKivi(kSmallModel), {.units = 2, .tailRows = 16, .headsOutermost = true});
}

// Nothing writes the gaps between the scales of groups of whole rows. NaN there would be ignored,
// but a huge number could pass for a scale.
TEST(Paged, GapsBetweenScalesMayHoldAnyNumber) {
  Spec spec = preset("kvcachex", kSmallModel);
  const std::vector<std::string> decoding = schedulesOf(spec, "registers");
  if (!decoding.empty()) spec.schedules = {decoding.front()};
  serveOneOfEach(spec, {.fill = 0x7f});
}

TEST(Paged, ABlockCanBeReadInTheStepThatFillsIt) {
  for (const bool slides : {false, true}) {
    CheckedEngine engine(slides ? shortKivi(kSmallModel) : houseInBlocks(),
                         {.tailRows = slides ? 16 : 0});
    Request& first = engine.create();
    engine.step({{first, 100}});
    Request& second = engine.share(first, 256 / engine.blockTokens());
    engine.step({{first, 160}, {second, 3}});
    engine.step({{second, 1}, {first, 1}});
  }
}

TEST(Paged, RejectedDraftsLeaveNoTraceAcrossABlocksEdge) {
  CheckedEngine engine(houseInBlocks());
  Request& request = engine.create();
  engine.feed({{request, 125}});
  for (int round = 0; round < 5; ++round) {
    engine.step({{request, 5}});
    engine.rewind(request, 4);
  }
}

TEST(Paged, ReadsWhatKvxsOwnCacheHolds) {
  CheckedCache cache(shortKivi(kSmallModel));
  CheckedEngine engine(shortKivi(kSmallModel));
  Sequence& sequence = cache.create();
  Request& request = engine.create();
  for (const int tokens : {150, 1, 9}) {
    const Output own = cache.step({{sequence, tokens}});
    const Output paged = engine.step({{request, tokens}});
    EXPECT_THAT(paged.lse, testing::Pointwise(testing::FloatNear(2e-3), own.lse));
  }
}

// Few long requests are cut into pieces, and many short ones share thread blocks.
TEST(Paged, AnyBatchOnAnyGrid) {
  for (const int blocks : {1, 3, 4, 7, 40}) {
    SCOPED_TRACE(blocks);
    CheckedEngine engine(houseInBlocks(), {.blocks = blocks, .maxLength = 12500});
    Request &huge = engine.create(), &tiny = engine.create(), &idle = engine.create();
    engine.feed({{tiny, 3}, {idle, 40}});
    for (int chunk = 0; chunk < (blocks > 4 ? 12 : 2); ++chunk) engine.write({{huge, 1024}});
    engine.step({{huge, 1}});
    engine.step({{tiny, 1}, {idle, 0}, {huge, 2}});
    engine.step({{tiny, 1}, {idle, 1}});
  }
}

TEST(Paged, DecodingBesideAPromptHasAKernelOfItsOwn) {
  if (!environment.isCuda()) GTEST_SKIP() << "only CUDA has kernels for a prompt's wide tiles";
  Spec spec = shortKivi(kSmallModel);
  spec.schedules = {schedulesOf(spec).front(), schedulesOf(spec, "shared").front()};
  CheckedEngine engine(spec);
  Request &decoding = engine.create(), &prompt = engine.create();
  engine.feed({{decoding, 90}, {prompt, 90}});
  engine.step({{decoding, 1}, {prompt, 200}});
  EXPECT_EQ(engine.latestWork().schedule, spec.schedules[0]);
  EXPECT_STREQ(engine.latestWork().long_schedule, spec.schedules[1].c_str());
  engine.step({{decoding, 1}, {prompt, 1}});
  EXPECT_EQ(engine.latestWork().long_schedule, nullptr);
}

TEST(Paged, AGraphServesLaterBatchesWithTheSameBits) {
  if (!environment.isCuda()) GTEST_SKIP() << "graphs are CUDA's";
  const std::shared_ptr<void> stream = newStream();
  CheckedEngine graphed(houseInBlocks(), {}, stream.get()), plain(houseInBlocks());
  Request &a = graphed.create(), &b = graphed.create(), &c = plain.create(), &d = plain.create();
  graphed.feed({{a, 126}});
  plain.feed({{c, 126}});
  CheckedEngine::Tensors tensors = graphed.tensorsFor({{a, 1}, {b, 1}});
  const auto replay = captureGraph(stream.get(), [&] { graphed.launch(tensors); });
  for (int step = 0; step < 4; ++step) {
    const Turns turns = step % 2 == 0 ? Turns{{a, 1}, {b, 1}} : Turns{{b, 1}, {a, 1}};
    graphed.upload(turns, tensors);
    replay();
    EXPECT_EQ(graphed.download(turns, tensors),
              plain.step(step % 2 == 0 ? Turns{{c, 1}, {d, 1}} : Turns{{d, 1}, {c, 1}}));
  }
}

TEST(Paged, RequestsWithSenselessLengthsAreLeftOut) {
  CheckedEngine engine(houseInBlocks());
  Request &a = engine.create(), &b = engine.create();
  CheckedEngine::Tensors tensors = engine.tensorsFor({{a, 2}, {b, 2}});
  engine.upload({{a, 2}, {b, 2}}, tensors);
  for (const std::vector<std::int32_t>& starts :
       {std::vector{0, 2, 400, 400}, {0, 2, -5, 3}, {0, 2, 4, 1}}) {
    tensors.queryStart.upload(starts);
    tensors.seqLens.upload(std::vector{2, 1, -7});
    engine.launch(tensors);
    EXPECT_THAT(tensors.step.lse->download(2UL * kSmallModel.qHeads),
                testing::Each(testing::Not(testing::IsNan())));
  }
}

TEST(Paged, BadArgumentsAreRefusedByName) {
  CheckedEngine engine(houseInBlocks());
  Request& request = engine.create();
  CheckedEngine::Tensors tensors = engine.tensorsFor({{request, 2}});
  engine.upload({{request, 2}}, tensors);
  kvx_paged_work work{.struct_size = sizeof work};
  const auto refusal = [](kvx_status status) { return status ? kvx_last_error() : "no error"; };
  const auto planning = [&](const std::function<void(kvx_paged_batch&)>& spoil) {
    kvx_paged_batch batch = engine.batchOf(tensors);
    spoil(batch);
    return refusal(kvx_paged_plan(engine.handle(), &batch, nullptr, &work));
  };
  const auto writing = [&](const std::function<void(kvx_paged_pool&)>& spoil) {
    kvx_paged_pool pool = engine.poolOf(tensors);
    spoil(pool);
    const kvx_step step = tensors.step.describe(0);
    return refusal(kvx_paged_write(engine.handle(), &work, &pool, &step, nullptr));
  };
  RawTensor few({kDLUInt, 8, 1}, {64});
  RawTensor shortTail({kDLUInt, 8, 1},
                      {2, kSmallModel.kvHeads, 128 * engine.layout().tail_row_bytes});
  RawTensor oneRow(kInt32, {1, 4});

  EXPECT_THAT(writing([](auto&) {}), HasSubstr("work is not from a plan"));
  EXPECT_THAT(planning([&](auto& batch) { batch.workspace = few.get(); }),
              HasSubstr("workspace has 64 bytes"));
  EXPECT_THAT(planning([](auto& batch) { batch.query_start = batch.seq_lens; }),
              HasSubstr("query_start has 2 rows"));
  EXPECT_THAT(planning([](auto& batch) { batch.rows = 9999; }), HasSubstr("max_rows is 1500"));
  EXPECT_STREQ(planning([](auto&) {}), "no error");
  EXPECT_THAT(writing([](auto& pool) { pool.tail = nullptr; }), HasSubstr("tail is NULL"));
  EXPECT_THAT(writing([&](auto& pool) { pool.tail = shortTail.get(); }),
              HasSubstr("128 rows, not 132"));
  EXPECT_THAT(writing([&](auto& pool) { pool.blocks = shortTail.get(); }),
              HasSubstr("whole number of units"));
  EXPECT_THAT(writing([&](auto& pool) { pool.block_table = oneRow.get(); }),
              HasSubstr("block_table has 1 row"));
}

TEST(Paged, ALibraryServesOneWayIn) {
  Spec spec = shortKivi(kSmallModel);
  kvx_paged_layout layout{.struct_size = sizeof layout};
  EXPECT_EQ(kvx_paged_get_layout(libraryFor(spec).get(), 0, &layout), KVX_INCOMPATIBLE);
  EXPECT_THAT(kvx_last_error(), HasSubstr("kvx-gen --paged"));
  spec.paged = true;
  kvx_cache* cache = nullptr;
  EXPECT_EQ(kvx_cache_create(libraryFor(spec).get(), device(), nullptr, &cache), KVX_INCOMPATIBLE);
  EXPECT_THAT(kvx_last_error(), HasSubstr("without --paged"));
}

std::vector<Named<Spec>> pooledSpecs() {
  std::vector<Named<Spec>> specs;
  for (const char* name : {"f16", "fp8", "q8_0", "kvx", "turboquant", "nvfp4", "exl2-q4"}) {
    specs.push_back({name, preset(name, kSmallModel)});
  }
  Spec windowed = houseInBlocks({.qHeads = 6,
                                 .kvHeads = 1,
                                 .keyDim = 100,
                                 .valueDim = 64,
                                 .type = Type::BF16,
                                 .sinks = true});
  windowed.layers[0].window = 70;
  windowed.layers[0].softcap = 3;
  specs.push_back({"window_cap_sinks", windowed});
  return specs;
}

class InAPool : public testing::TestWithParam<Named<Spec>> {};

TEST_P(InAPool, MatchesTheReference) { serveOneOfEach(GetParam().value, {.tailRows = 64}); }

INSTANTIATE_TEST_SUITE_P(Pooled, InAPool, testing::ValuesIn(pooledSpecs()), kByName);

}  // namespace
}  // namespace kvx::conformance

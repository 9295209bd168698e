// Every kind of kernel and every path through a step, small enough for compute-sanitizer.
#include <fstream>
#include <sstream>

#include "tests/conformance/checked_engine.h"
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

void touchEveryPath(const Spec& spec) {
  CheckedCache cache(spec, {.kv_heads = 1});
  Sequence& parent = cache.create();
  cache.step({{parent, 5}});
  cache.append({{parent, 122}});
  cache.step({{parent, 1}});
  Sequence& child = cache.fork(parent);
  cache.drop(child, 3);
  cache.step({{child, 6}, {parent, 1}}, {.outIsF32 = true});
  cache.readAll();
}

TEST(Smoke, KeysGroupedAlongTokens) { touchEveryPath(shortKivi()); }
TEST(Smoke, KeysGroupedAlongChannels) { touchEveryPath(preset("q4_0")); }
TEST(Smoke, Unquantized) { touchEveryPath(preset("f16")); }
TEST(Smoke, Rotated) { touchEveryPath(preset("exl2-q4")); }
TEST(Smoke, ScalesOfOneByte) { touchEveryPath(preset("nvfp4", {.keyDim = 32})); }

TEST(Smoke, CentredWithExactFirstTokens) {
  Spec spec = preset("kvx", {.keyDim = 32});
  spec.preset.clear();
  Layer& layer = spec.layers.front();
  layer.keys.meanTokens = layer.keys.residual.tokens = layer.values.residual.tokens = 32;
  touchEveryPath(spec);
}

TEST(Smoke, OneScaleForEachUnrotatedToken) {
  Spec spec = preset("q8_0", {.keyDim = 32});
  spec.preset.clear();
  Layer& layer = spec.layers.front();
  layer.keys.residual.tokens = layer.values.residual.tokens = 32;
  touchEveryPath(spec);
}

TEST(Smoke, SplitsAreMerged) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1, .splits = 3});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 300}});
  cache.step({{sequence, 1}});
  cache.step({{sequence, 3}});
}

TEST(Smoke, OneBlockTakesManyPagesAndStreams) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1, .blocks = 1});
  Sequence &a = cache.create(), &b = cache.create();
  cache.append({{a, sized(400, 2300)}, {b, 70}});
  cache.step({{a, 1}, {b, 1}});
}

TEST(Smoke, WindowCapAndSinks) {
  Spec spec =
      shortKivi({.qHeads = 8, .kvHeads = 1, .keyDim = 64, .type = Type::BF16, .sinks = true});
  spec.layers[0].window = 70;
  spec.layers[0].softcap = 3;
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.append({{sequence, 190}});
  for (const int tokens : {1, 4, 1}) cache.step({{sequence, tokens}});
}

// Scores a prompt in chunks and then decode steps, and evicts enough from pages to repack them.
void touchEveryEvictionPath(const Spec& spec) {
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(240, 20, 2));
  cache.setPromptLength(sequence, 270);
  cache.append({{sequence, 260}});
  cache.step({{sequence, 10}});
  cache.step({{sequence, 1}});
  Sequence& child = cache.fork(sequence);
  cache.setBudget(child, inTokens(30, 5));
  cache.step({{child, 1}, {sequence, 3}});
  cache.step({{child, 1}});
}

TEST(Smoke, EvictionByEachHead) { touchEveryEvictionPath(smallEvicting("h2o")); }
TEST(Smoke, EvictionWithASharedBudget) { touchEveryEvictionPath(smallEvicting("adakv")); }
TEST(Smoke, EvictionOfOneSet) { touchEveryEvictionPath(smallEvicting("kvcachex")); }

TEST(Smoke, AnEnginesPool) {
  CheckedEngine engine(shortKivi(kSmallModel), {.blocks = 5, .maxLength = 500});
  Request &a = engine.create(), &b = engine.create();
  engine.step({{a, 300}, {b, 5}});
  engine.step({{a, 1}, {b, 70}});
}

// The loader passes over a layer that it cannot find, and then nothing would be validated.
TEST(VulkanValidation, IsOnWhereItIsAskedFor) {
  if (!std::getenv("VK_INSTANCE_LAYERS")) GTEST_SKIP() << "VK_INSTANCE_LAYERS is not set";
  std::ostringstream mapped;
  mapped << std::ifstream("/proc/self/maps").rdbuf();
  EXPECT_NE(mapped.str().find("libVkLayer_khronos_validation"), std::string::npos);
}

TEST(Smoke, PagesDecodedOnce) {
  Spec spec = shortKivi(kSmallModel);
  std::vector<std::string> schedules;
  for (const char* method : {"registers", "shared", "wgmma", "channels"}) {
    const std::vector<std::string> all = schedulesOf(spec, method);
    if (!all.empty()) schedules.push_back(all.front());
  }
  if (schedules.empty()) GTEST_SKIP() << environment.target << " has no tensor cores";
  spec.schedules = schedules;
  for (const std::string& schedule : schedules) {
    CheckedCache cache(spec, {.kv_heads = 1, .schedule = schedule.c_str(), .blocks = 2});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 900}});
    cache.step({{sequence, 40}});
  }
}

}  // namespace
}  // namespace kvx::conformance

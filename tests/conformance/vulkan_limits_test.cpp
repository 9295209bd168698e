// A Vulkan device's limits, imposed by a description or by a driver that refuses, and its loss.
#include <gmock/gmock.h>

#include <format>
#include <nlohmann/json.hpp>
#include <numeric>

#include "tests/conformance/exercise.h"
#include "tests/conformance/vulkan_engine.h"

namespace kvx::conformance {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

using VulkanLimits = OnVulkan;
using FullVulkanLimits = OnVulkan;

// In chunks, so that no tensor is large; one plan reserves it all.
Output attendOver8MiB() {
  constexpr int kChunk = 512, kChunks = 16;
  CheckedCache cache(preset("f16"));
  Sequence& sequence = cache.create();
  const Batch batch = {{sequence, kChunk}};
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  must(cache.plan(batch, kChunks, Action::Append));
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    cache.feed(batch, tensors, Action::Append);
    cache.launch(tensors, Action::Append);
  }
  EXPECT_GE(cache.stats().page_bytes, 8 * kMiB);
  const Batch decode = {{sequence, 1}};
  tensors = cache.tensorsFor(decode);
  cache.feed(decode, tensors);
  must(cache.plan(decode));
  cache.launch(tensors);
  return cache.download(decode, tensors);
}

TEST_F(VulkanLimits, SmallAllocationsGiveTheSameResult) {
  const Output unlimited = attendOver8MiB();
  for (const std::string limit : {"maxMemoryAllocationSize", "maxBufferSize",
                                  "maxStorageBufferRange", "refusedAllocationSize"}) {
    const Engine engine({.limits = std::format(R"("{}": {})", limit, kMiB + 1)});
    EXPECT_TRUE(attendOver8MiB() == unlimited) << limit;
    EXPECT_LE(spy.largestAllocation, kMiB) << limit;
  }
  for (const bool onlyToMap : {false, true}) {
    const Engine engine;
    spy.refusesAbove = 3 * kMiB / 2;
    spy.refusesOnlyToMap = onlyToMap;
    EXPECT_TRUE(attendOver8MiB() == unlimited) << "refusing only to map: " << onlyToMap;
    EXPECT_GT(spy.largestAllocation, spy.refusesAbove);
  }
}

void expectForksWithNoWaitToTakeBoundedMemory(int forks) {
  const Engine engine;
  CheckedCache cache(shortKivi());
  Sequence& parent = cache.create();
  cache.append({{parent, 100}});
  spy.lags = true;
  for (int fork = 0; fork < forks; ++fork) {
    kvx_sequence* child = nullptr;
    must(kvx_sequence_fork(parent.handle, nullptr, &child));
    kvx_sequence_release(child);
  }
  EXPECT_GE(spy.submits, forks);
  EXPECT_LE(spy.commandBuffers, 1024);
  EXPECT_LE(spy.allocations, 32);
  cache.step({{cache.fork(parent), 1}, {parent, 1}});
}

TEST_F(VulkanLimits, ForksWithNoWaitTakeBoundedMemory) {
  expectForksWithNoWaitToTakeBoundedMemory(2500);
}

TEST_F(FullVulkanLimits, ForksWithNoWaitTakeBoundedMemory) {
  expectForksWithNoWaitToTakeBoundedMemory(30000);
}

TEST_F(VulkanLimits, LayersThatDifferOnlyInTheirWindowShareTheirPipelines) {
  const auto pipelinesFor = [](int layers) {
    Spec spec = shortKivi(kSmallModel);
    spec.layers.resize(layers, spec.layers[0]);
    for (int layer = 0; layer < layers; ++layer) spec.layers[layer].window = 8 + layer;
    const Engine engine;
    CheckedCache cache(spec, {.kv_heads = 1});
    const std::size_t pipelines = spy.pinnedSubgroups.size();
    // Each layer must still attend to its own window.
    Sequence& sequence = cache.create();
    cache.append({{sequence, 140}});
    cache.step({{sequence, 1}});
    return pipelines;
  };
  EXPECT_EQ(pipelinesFor(128), pipelinesFor(2));
}

TEST_F(VulkanLimits, RingsOfManyLayersAreSplitToFit) {
  const Engine engine({.limits = R"("maxMemoryAllocationSize": 1048576)"});
  Spec spec = shortKivi();
  spec.layers.resize(3, spec.layers[0]);
  // Each layer's rings then take over half a MiB.
  CheckedCache cache(spec, {.kv_heads = 1, .max_drop = 1024});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 100}});
  cache.step({{cache.fork(sequence), 1}, {sequence, 2}});
  EXPECT_GT(cache.stats().ring_bytes, 3 * kMiB);
}

TEST_F(VulkanLimits, LayersThatAreHeldApartStillKeepOneSet) {
  const Engine engine({.limits = R"("maxMemoryAllocationSize": 1048576)"});
  Spec spec = smallEvicting("kvcachex");
  spec.layers.resize(2, spec.layers[0]);
  CheckedCache cache(spec);
  Sequence& sequence = cache.create();
  cache.setBudget(sequence, inTokens(40, 10, 2));
  cache.append({{sequence, 150}});
  cache.step({{sequence, 1}});
  EXPECT_EQ(cache.read(sequence)[0][0].positions, cache.read(sequence)[1][1].positions);
}

void expectToStayUsable(const testing::Matcher<std::string>& message) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1, .slab_bytes = kMiB});
  Sequence &sequence = cache.create(), &greedy = cache.create();
  cache.append({{sequence, 100}});
  EXPECT_EQ(cache.plan({{greedy, 1'000'000}}, 1, Action::Append), KVX_OUT_OF_MEMORY);
  EXPECT_THAT(kvx_last_error(), message);
  cache.step({{sequence, 1}, {greedy, 3}});
}

TEST_F(VulkanLimits, WhatCannotFitSaysWhatIsWantedAndFree) {
  const Engine engine({.limits = R"("memorySize": 16777216)"});
  expectToStayUsable(
      ContainsRegex("must grow by 9[0-9]{7} bytes, and the device has 1[0-9]{7} free"));
}

TEST_F(VulkanLimits, TooManyAllocationsAreAnError) {
  const Engine engine({.limits = R"("maxMemoryAllocationCount": 60)"});
  expectToStayUsable(AllOf(ContainsRegex("must grow by [0-9]+ more bytes.* has [0-9]+ free"),
                           HasSubstr("allows only 60 allocations")));
}

TEST_F(VulkanLimits, GridsStayWithinTheWorkgroupCount) {
  const Engine engine({.limits = R"("maxComputeWorkGroupCount": 3)"});
  exercise(shortKivi(), {.kv_heads = 1, .blocks = 5}, 40);
  EXPECT_EQ(spy.largestGrid, 3U);
}

TEST_F(VulkanLimits, OnlyUnifiedMemoryGoesWithoutStaging) {
  const auto run = [](const std::string& limits) {
    const Engine engine({.limits = limits});
    CheckedCache cache(shortKivi(), {.kv_heads = 1});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 70}});
    cache.step({{sequence, 1}});
    return spy.copies;
  };
  EXPECT_GT(run(R"("unifiedMemory": false)"), 0);
  // A GPU's memory may be either.
  if (environment.onCpu) EXPECT_EQ(run(""), 0);
}

TEST_F(VulkanLimits, TransfersGoInPartsThroughOneStagingBuffer) {
  const Engine engine({.limits = R"("unifiedMemory": false)"});
  std::vector<std::uint32_t> sent(3 * kMiB / 4 + 5), received(sent.size());
  std::iota(sent.begin(), sent.end(), 1);
  const std::size_t bytes = std::span(sent).size_bytes();
  const DeviceMemory memory = allocate(bytes);
  spy.refusesAbove = kMiB;
  must(kvx_device_upload(device(), memory.get(), sent.data(), bytes, nullptr));
  must(kvx_device_download(device(), received.data(), memory.get(), bytes, nullptr));
  EXPECT_TRUE(received == sent);
  EXPECT_EQ(spy.copies, 2 * 4);
  spy.allocations = 0;
  must(kvx_device_upload(device(), memory.get(), sent.data(), kMiB, nullptr));
  must(kvx_device_download(device(), received.data(), memory.get(), 4, nullptr));
  EXPECT_EQ(spy.allocations, 0);
}

// Of the launches alone.
int submitsOf(CheckedCache& cache, const Batch& batch) {
  int submits = 0;
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  cache.check(batch, tensors, [&] {
    must(cache.plan(batch));
    spy.submits = spy.dispatches = 0;
    cache.launch(tensors);
    EXPECT_EQ(spy.submits, spy.dispatches);
    submits = spy.submits;
  });
  return submits;
}

TEST_F(VulkanLimits, ALongPromptTakesSeveralSubmitsAndDecodingOne) {
  const Engine engine({.limits = R"("maxSubmitWork": 1000000)"});
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence &sequence = cache.create(), &other = cache.create();
  spy.dispatches = 0;
  cache.append({{sequence, 600}});
  EXPECT_GE(spy.dispatches, 1 + 3);  // the plan's, and a part of the flush each
  // 70 tokens of 4 heads attend to over 600 of 256 channels, which is 43 million.
  EXPECT_GE(submitsOf(cache, {{sequence, 70}, {other, 1}}), 40);
  EXPECT_EQ(submitsOf(cache, {{sequence, 16}, {other, 1}}), 1);
  cache.readAll();
}

TEST_F(VulkanLimits, ScoringAndEvictingALongPromptTakeSeveralSubmits) {
  const auto run = [](const std::string& limits) {
    const Engine engine({.limits = limits});
    CheckedCache cache(smallEvicting("h2o"));
    Sequence& sequence = cache.create();
    cache.setBudget(sequence, inTokens(60, 20));
    spy.dispatches = 0;
    // A block of the matrix path scores some hundred tokens at once.
    cache.append({{sequence, sized(200, 1400)}});
    const int dispatches = spy.dispatches;
    cache.step({{sequence, 20}});
    return dispatches;
  };
  EXPECT_GT(run(R"("maxSubmitWork": 400000)"), run("") + 20);
}

void expectEveryCallToFail(Engine& engine, Spy::Fault fault, const std::string& message) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 40}});
  engine.startFault(fault);
  EXPECT_EQ(kvx_device_wait(device(), nullptr), KVX_DEVICE_ERROR);
  EXPECT_THAT(kvx_last_error(), HasSubstr(message));
  spy.submits = 0;
  EXPECT_EQ(cache.plan({{sequence, 1}}), KVX_DEVICE_ERROR);
  EXPECT_THAT(kvx_last_error(), HasSubstr("the device was lost"));
  EXPECT_EQ(spy.submits, 0);
}

TEST_F(VulkanLimits, ALostDeviceIsAnError) {
  Engine engine;
  expectEveryCallToFail(engine, Spy::Fault::Lost, "the device was lost");
}

TEST_F(VulkanLimits, ADeviceThatNeverFinishesIsAnError) {
  // The spy's waits end at once. A description cannot raise a GPU's 60 seconds.
  const int seconds = sized(600, 50);
  Engine engine({.limits = std::format(R"("maxSubmitSeconds": {})", seconds)});
  expectEveryCallToFail(engine, Spy::Fault::Hung,
                        std::format("has finished nothing for {} s", seconds));
}

// Whatever the plan reserves and no step writes takes no real memory on a CPU.
TEST_F(VulkanLimits, ThePlanOfALargeModelIsWhatTheRuntimeHolds) {
  const Engine engine({.limits = R"("maxMemoryAllocationSize": 2147483648)"});
  Spec spec = preset("kivi", {.qHeads = 64, .kvHeads = 8});
  spec.layers.resize(80, spec.layers[0]);
  const auto planned = nlohmann::json::parse(generate(spec, {"--plan=1x131072", "--json"}));
  CheckedCache cache(spec, {.slab_bytes = 8 * kGiB});
  const kvx_status status = cache.plan({{cache.create(), 131072}}, 1, Action::Append);
  if (status == KVX_OUT_OF_MEMORY &&
      testing::Value(kvx_last_error(), HasSubstr("and the device has"))) {
    GTEST_SKIP() << "the device is too small: " << kvx_last_error();
  }
  must(status);
  const kvx_stats held = cache.stats();
  EXPECT_EQ(held.page_bytes, planned["page_bytes"].get<std::uint64_t>());
  EXPECT_EQ(held.page_bytes + held.ring_bytes, planned["bytes"].get<std::uint64_t>());
  EXPECT_LE(held.reserved_bytes, planned["bytes"].get<std::uint64_t>() * 101 / 100);
  EXPECT_LE(spy.largestAllocation, 2 * kGiB);
}

// One late key outweighs all the others. Its value is 7, and theirs are -1.
void attendBeyond2GiB(bool writesEveryPage) {
  const Engine engine({.limits = R"("maxMemoryAllocationSize": 2147483648)"});
  constexpr int kChunk = 100'000, kChunks = 50;
  CheckedCache cache(preset("f16"), {.kv_heads = 1, .slab_bytes = 8 * kGiB});
  Sequence& ballast = cache.create();
  Sequence& sequence = cache.create([](const Cell& cell) {
    return cell.position == 250 ? cell.pick(1, 6, 7) : cell.pick(1, 0, -1);
  });
  std::vector<StepTensors> row = cache.tensorsFor({{sequence, 1}});
  cache.feed({{sequence, 1}}, row);
  if (writesEveryPage) {
    DLTensor k = *row[0].k.get(), v = *row[0].v.get();
    std::int64_t shape[] = {kChunk, 1, 128}, strides[] = {0, 128, 1};
    k.shape = v.shape = shape;
    k.strides = v.strides = strides;
    const kvx_step repeated = {.struct_size = sizeof repeated, .k = &k, .v = &v};
    must(cache.plan({{sequence, kChunk}}, kChunks, Action::Append));
    for (int i = 0; i < kChunks; ++i) must(kvx_cache_append(cache.handle(), &repeated, nullptr));
  } else {
    must(cache.plan({{ballast, kChunk * kChunks}, {sequence, 400}}, 1, Action::Append));
  }
  cache.append({{sequence, 400}});
  cache.feed({{sequence, 1}}, row);
  must(cache.plan({{sequence, 1}}));
  cache.launch(row);
  EXPECT_THAT(cache.download({{sequence, 1}}, row).out, testing::Each(7.0F));
  const kvx_stats stats = cache.stats();
  EXPECT_GT(writesEveryPage ? stats.page_bytes : stats.reserved_bytes, kGiB * 235 / 100);
  EXPECT_LE(spy.largestAllocation, 2 * kGiB);
}

TEST_F(VulkanLimits, APoolBeyondTheLargestAllocation) { attendBeyond2GiB(false); }
TEST_F(FullVulkanLimits, ASequenceBeyondTheLargestAllocation) { attendBeyond2GiB(true); }

}  // namespace
}  // namespace kvx::conformance

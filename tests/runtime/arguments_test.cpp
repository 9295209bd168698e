// Every bad tensor, argument or order of calls gets one message that names it, and changes nothing.
#include <array>
#include <thread>

#include "tests/runtime/cache_fixture.h"

namespace kvx::runtime {
namespace {

class Arguments : public CacheFixture {};

TEST_F(Arguments, BadTensorsOfAStep) {
  kvx_sequence* sequence = sequenceOf(40);
  ASSERT_TRUE(succeeds(plan({{sequence, 3}})));
  std::array<std::int64_t, 3> strides{};
  alignas(16) std::array<std::uint16_t, 3 * kQHeads * kDim> onHost{};
  const auto stride = [&](DLTensor& tensor, std::array<std::int64_t, 3> given) {
    strides = given;
    tensor.strides = strides.data();
  };
  const std::vector<std::pair<const char*, std::function<void(Step&)>>> cases{
      {"q is NULL", [](Step& s) { s.step.q = nullptr; }},
      {"k is NULL", [](Step& s) { s.step.k = nullptr; }},
      {"v is NULL", [](Step& s) { s.step.v = nullptr; }},
      {"out is NULL", [](Step& s) { s.step.out = nullptr; }},
      {"sinks is NULL, but layer 1", [](Step& s) { s.step.sinks = nullptr; }},
      {"sinks is given, but layer 0", [](Step& s) { s.step.layer = 0; }},
      {"layer 3 is not in the cache", [](Step& s) { s.step.layer = 3; }},
      {"step: struct_size is 0", [](Step& s) { s.step.struct_size = 0; }},
      {"q is on the host, but the cache is on host:0", [](Step& s) { s.q.device = {kDLCPU, 0}; }},
      {"v is on cuda:1", [](Step& s) { s.v.device = {kDLCUDA, 1}; }},
      {"k is bf16, the library expects f16", [](Step& s) { s.k.dtype.code = kDLBfloat; }},
      {"q is f16x2", [](Step& s) { s.q.dtype.lanes = 2; }},
      {"out is f64, the library expects f16 or f32", [](Step& s) { s.out.dtype.bits = 64; }},
      {"lse is f16, the library expects f32", [](Step& s) { s.lse.dtype = kF16; }},
      {"k has 2 dimensions, the library expects 3", [](Step& s) { s.k.ndim = 2; }},
      {"v has 0 dimensions", [](Step& s) { s.v.shape = nullptr; }},
      {"k has 1 head, the library expects 2", [](Step& s) { s.k.shape[1] = 1; }},
      {"q has 4 channels, the library expects 8", [](Step& s) { s.q.shape[2] = 4; }},
      {"sinks has 2 heads, the library expects 4", [](Step& s) { s.sinks.shape[0] = 2; }},
      {"out has 2 rows, but the plan has 3 tokens", [](Step& s) { s.out.shape[0] = 2; }},
      {"lse has 0 rows, but the plan has 3 tokens", [](Step& s) { s.lse.shape[0] = 0; }},
      {"q has -1 rows", [](Step& s) { s.q.shape[0] = -1; }},
      {"v has NULL data", [](Step& s) { s.v.data = nullptr; }},
      {"k is not aligned to 16 bytes", [](Step& s) { s.k.byte_offset = 2; }},
      {"q is not allocated", [&](Step& s) { s.q.data = onHost.data(); }},
      {"v is not allocated", [](Step& s) { s.v.shape[0] = 4; }},
      {"q must be contiguous in its channels", [&](Step& s) { stride(s.q, {32, 1, 4}); }},
      {"k has a row stride of -16", [&](Step& s) { stride(s.k, {-16, 8, 1}); }},
      {"q has a row stride of 4294967296", [&](Step& s) { stride(s.q, {1L << 32, 8, 1}); }},
      {"out has a head stride of 0", [&](Step& s) { stride(s.out, {32, 0, 1}); }},
      {"v has a head stride of 4, which is not aligned", [&](Step& s) { stride(s.v, {8, 4, 1}); }}};
  for (const auto& [message, spoil] : cases) {
    Step& made = stepFor(kWindowedLayer, 3);
    spoil(made);
    EXPECT_TRUE(refused(kvx_cache_step(cache, &made.step, nullptr), message)) << message;
  }
  takeStep();
  expectStamps();
}

TEST_F(Arguments, BadTensorsOfARead) {
  kvx_sequence* sequence = sequenceOf(5);
  const auto read = [&](DLTensor keys, DLTensor positions, std::uint32_t layer = 0) {
    const kvx_read request{sizeof request, layer, &keys, nullptr, &positions};
    return kvx_sequence_read(sequence, &request, nullptr);
  };
  constexpr DLDataType kI32{kDLInt, 32, 1};
  DLTensor keys = tensor(kF32, {kKvHeads, 5, kDim});
  const DLTensor positions = tensor(kI32, {kKvHeads, 5});
  EXPECT_TRUE(succeeds(read(keys, positions)));
  EXPECT_TRUE(refused(read(keys, positions, 7), "layer 7 is not in the cache"));
  EXPECT_TRUE(refused(read(tensor(kF32, {kKvHeads, 4, kDim}), positions),
                      "keys has 4 rows, but the sequence has 5 live tokens"));
  EXPECT_TRUE(refused(read(keys, tensor(kI32, {kKvHeads, 6})),
                      "positions has 6 rows, but the other tensors have 5"));
  EXPECT_TRUE(refused(read(keys, tensor(kF32, {kKvHeads, 5})), "positions is f32"));
  std::array<std::int64_t, 3> transposed{kDim, kKvHeads * kDim, 1};
  keys.strides = transposed.data();
  EXPECT_TRUE(refused(read(keys, positions), "keys must be contiguous in its rows"));
}

TEST_F(Arguments, BadOptions) {
  const kvx_allocator halfAnAllocator{sizeof halfAnAllocator};
  const kvx_allocator misaligned{sizeof misaligned, nullptr,
                                 [](void*, std::size_t) { return reinterpret_cast<void*>(16); },
                                 [](void*, void*, std::size_t) {}};
  const kvx_allocator elsewhere{sizeof elsewhere, nullptr,
                                [](void*, std::size_t) { return reinterpret_cast<void*>(256); },
                                misaligned.free};
  const std::vector<std::pair<const char*, kvx_cache_options>> cases{
      {"first_layer 3", {.first_layer = 3}},
      {"layer_count 4294967295", {.first_layer = 1, .layer_count = UINT32_MAX}},
      {"kv_heads is 1025", {.kv_heads = 1025}},
      {"max_drop is 65537", {.max_drop = 65537}},
      {"blocks is 65536", {.blocks = 65536}},
      {"splits is 1001", {.splits = 1001}},
      {"'fast' is not among the library's for this device: 'plain', ", {.schedule = "fast"}},
      {"both allocate and free", {.allocator = &halfAnAllocator}},
      {"allocator's memory is not aligned to 256", {.allocator = &misaligned}},
      {"allocator's memory is not allocated", {.allocator = &elsewhere}}};
  for (const auto& [message, options] : cases) {
    EXPECT_TRUE(refused(createCache(options), message)) << message;
    EXPECT_EQ(cache, nullptr);
  }
}

TEST_F(Arguments, BadPlans) {
  kvx_sequence* sequence = sequenceOf(10);
  kvx_cache* other = nullptr;
  kvx_sequence* stranger = nullptr;
  ASSERT_TRUE(succeeds(kvx_cache_create(library, device, nullptr, &other)));
  ASSERT_TRUE(succeeds(kvx_sequence_create(other, &stranger)));
  EXPECT_TRUE(refused(plan({{sequence, 1}, {stranger, 1}}), "sequence 1 belongs to another cache"));
  kvx_cache_release(other);

  EXPECT_TRUE(refused(plan({{nullptr, 1}}), "sequence 0 is NULL"));
  EXPECT_TRUE(refused(plan({{sequence, 1}, {sequence, 0}}), "listed twice, at 0 and 1"));
  EXPECT_TRUE(refused(plan({{sequence, UINT32_MAX}}), "sequence 0 would have 4294967305 tokens"));
  EXPECT_TRUE(refused(plan({{sequence, 1 << 16}}, 1 << 16), "the limit is 1073741824"));
  const kvx_plan noLists{sizeof noLists, 1};
  EXPECT_TRUE(refused(kvx_cache_plan(cache, &noLists, nullptr), "sequences and tokens"));
  EXPECT_EQ(kvx_sequence_length(sequence), 10);
  expectStamps();
}

TEST_F(Arguments, BadDrops) {
  EXPECT_TRUE(refused(drop(sequenceOf(3), 4), "cannot drop 4 tokens of 3"));
  kvx_sequence* sequence = sequenceOf(100);
  ASSERT_TRUE(succeeds(drop(sequence, 10)));
  EXPECT_TRUE(refused(drop(sequence, 7), "max_drop is 16, and the sequence has reached 100"));
  expectStamps();
}

TEST_F(Arguments, CallsOutOfOrder) {
  const auto step = [&](std::uint32_t layer) {
    return kvx_cache_step(cache, &stepFor(layer, 1).step, nullptr);
  };
  kvx_sequence* sequence = createSequence();
  kvx_sequence* child = nullptr;
  EXPECT_TRUE(fails(step(0), KVX_INVALID_STATE, "nothing is planned"));
  ASSERT_TRUE(succeeds(plan({{sequence, 1}}, 1, /*appendOnly=*/true)));
  EXPECT_TRUE(fails(step(0), KVX_INVALID_STATE, "append_only"));
  ASSERT_TRUE(succeeds(plan({{sequence, 1}})));
  ASSERT_TRUE(succeeds(step(0)));
  EXPECT_TRUE(fails(step(0), KVX_INVALID_STATE, "layer 0 has taken all of its planned steps"));
  EXPECT_TRUE(fails(plan({}), KVX_INVALID_STATE, "layer 1 has taken 0 steps"));
  EXPECT_TRUE(fails(fork(sequence, child), KVX_INVALID_STATE, "cannot fork a sequence"));
  EXPECT_TRUE(fails(drop(sequence, 1), KVX_INVALID_STATE, "cannot drop a sequence"));
  release(sequence);
  EXPECT_TRUE(succeeds(plan({})));
}

TEST_F(Arguments, OnlyStepsAndAppendsCanBeCaptured) {
  kvx_sequence* sequence = sequenceOf(10);
  HostDriver::Graph graph;
  const kvx_plan request{sizeof request};
  const kvx_read read{sizeof read};
  kvx_sequence* child = nullptr;
  char byte = 0;
  void* data = tensor(kF32, {1}).data;
  const auto outside = [](kvx_status status, const std::string& call) {
    return fails(status, KVX_INVALID_STATE, call + " cannot be captured");
  };
  EXPECT_TRUE(outside(kvx_cache_plan(cache, &request, &graph), "plan"));
  EXPECT_TRUE(outside(kvx_sequence_fork(sequence, &graph, &child), "fork"));
  EXPECT_TRUE(outside(kvx_sequence_drop(sequence, 1, &graph), "drop"));
  EXPECT_TRUE(outside(kvx_sequence_read(sequence, &read, &graph), "read"));
  EXPECT_TRUE(outside(kvx_device_wait(device, &graph), "wait"));
  EXPECT_TRUE(outside(kvx_device_upload(device, data, &byte, 1, &graph), "download"));
  EXPECT_TRUE(refused(kvx_cache_step(cache, &stepFor(0, 0).step, &graph), "at least one row"));
  EXPECT_TRUE(graph.empty());
}

TEST_F(Arguments, NullHandlesAndResults) {
  kvx_cache* newCache = nullptr;
  kvx_sequence* sequence = nullptr;
  kvx_library* newLibrary = nullptr;
  kvx_device* newDevice = nullptr;
  char byte = 0;
  EXPECT_TRUE(refused(kvx_library_load(nullptr, nullptr, &newLibrary), "path is NULL"));
  EXPECT_TRUE(refused(kvx_library_load("", nullptr, nullptr), "library is NULL"));
  EXPECT_TRUE(refused(kvx_library_get_info(library, nullptr), "info is NULL"));
  EXPECT_TRUE(refused(kvx_library_get_layer_info(nullptr, 0, nullptr), "library is NULL"));
  EXPECT_TRUE(refused(kvx_device_open(nullptr, &newDevice), "id is NULL"));
  EXPECT_TRUE(refused(kvx_device_open_for(nullptr, &newDevice), "library is NULL"));
  EXPECT_TRUE(refused(kvx_device_get_info(nullptr, nullptr), "device is NULL"));
  EXPECT_TRUE(refused(kvx_device_wait(nullptr, nullptr), "device is NULL"));
  EXPECT_TRUE(refused(kvx_device_allocate(device, 1, nullptr), "data is NULL"));
  EXPECT_TRUE(refused(kvx_device_upload(device, &byte, nullptr, 1, nullptr), "source is NULL"));
  EXPECT_TRUE(
      refused(kvx_device_download(device, &byte, nullptr, 1, nullptr), "download's source"));
  EXPECT_TRUE(refused(kvx_cache_create(library, nullptr, nullptr, &newCache), "device is NULL"));
  EXPECT_TRUE(refused(kvx_cache_plan(cache, nullptr, nullptr), "plan is NULL"));
  EXPECT_TRUE(refused(kvx_cache_step(cache, nullptr, nullptr), "step is NULL"));
  EXPECT_TRUE(refused(kvx_cache_append(cache, nullptr, nullptr), "step is NULL"));
  EXPECT_TRUE(refused(kvx_cache_get_stats(cache, 0, nullptr), "stats is NULL"));
  EXPECT_TRUE(refused(kvx_sequence_create(nullptr, &sequence), "cache is NULL"));
  EXPECT_TRUE(refused(kvx_sequence_fork(nullptr, nullptr, &sequence), "parent is NULL"));
  EXPECT_TRUE(refused(kvx_sequence_drop(nullptr, 1, nullptr), "sequence is NULL"));
  EXPECT_TRUE(refused(kvx_sequence_read(createSequence(), nullptr, nullptr), "read is NULL"));
  EXPECT_EQ(kvx_sequence_length(nullptr), 0);
  kvx_sequence_release(nullptr);
  kvx_cache_release(nullptr);
  kvx_device_free(device, nullptr);
  kvx_device_release(nullptr);
  kvx_library_release(nullptr);
}

TEST_F(Arguments, ANewerHeadersFieldsMustBeUnset) {
  struct {
    kvx_plan known;
    std::uint64_t added;
  } newer{{sizeof newer}, 0};
  EXPECT_TRUE(succeeds(kvx_cache_plan(cache, &newer.known, nullptr)));
  newer.added = 1;
  EXPECT_TRUE(refused(kvx_cache_plan(cache, &newer.known, nullptr), "plan sets a field"));
}

TEST_F(Arguments, AnOlderHeadersStructsEndSooner) {
  kvx_sequence* sequence = createSequence();
  const std::uint32_t tokens = 3;
  // What follows the caller's struct is not ours to read or write.
  const kvx_plan older{offsetof(kvx_plan, steps), 1, &sequence, &tokens, /*steps=*/7};
  EXPECT_TRUE(succeeds(kvx_cache_plan(cache, &older, nullptr)));
  EXPECT_EQ(kvx_sequence_length(sequence), tokens);
  kvx_stats stats{.struct_size = offsetof(kvx_stats, pages), .pages = 12345};
  EXPECT_TRUE(succeeds(kvx_cache_get_stats(cache, 0, &stats)));
  EXPECT_EQ(stats.struct_size, offsetof(kvx_stats, pages));
  EXPECT_EQ(stats.sequences, 1);
  EXPECT_EQ(stats.pages, 12345);
  for (const std::size_t size : {sizeof(void*), sizeof stats - 4, SIZE_MAX - 7}) {
    stats.struct_size = size;
    EXPECT_TRUE(refused(kvx_cache_get_stats(cache, 0, &stats), "stats: struct_size is"));
  }
}

TEST_F(Arguments, EachThreadHasItsOwnMessage) {
  const kvx_status status = kvx_cache_plan(cache, nullptr, nullptr);
  std::thread([] {
    EXPECT_TRUE(refused(kvx_device_wait(nullptr, nullptr), "device is NULL"));
  }).join();
  EXPECT_TRUE(refused(status, "plan is NULL"));
}

}  // namespace
}  // namespace kvx::runtime

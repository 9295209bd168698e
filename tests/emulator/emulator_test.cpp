// The emulator must itself be right, and must catch what it claims to catch.
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/device/cuda/api.h"

namespace {

#define ASSERT_CUDA(call) ASSERT_EQ(call, CUDA_SUCCESS)

constexpr unsigned kThreads = 64;
constexpr unsigned kWords = 256;
constexpr unsigned kSharedBytes = 1024;
constexpr std::uint32_t kGarbage = 0xffffffff;

class Emulator : public testing::Test {
 protected:
  void SetUp() override {
    CUcontext context = nullptr;
    ASSERT_CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    ASSERT_CUDA(cuCtxPushCurrent(context));
    ASSERT_CUDA(cuMemAlloc(&memory_, kWords * sizeof(std::uint32_t)));
  }

  void TearDown() override {
    ASSERT_CUDA(cuMemFree(memory_));
    ASSERT_CUDA(cuCtxPopCurrent(nullptr));
    ASSERT_CUDA(cuDevicePrimaryCtxRelease(0));
  }

  // The body sees the buffer as `p` and its thread as `t`.
  void launch(const std::string& body, unsigned blocks = 1, CUstream stream = nullptr) {
    const std::string source =
        "#include \"kvx_prelude.cuh\"\nKVX_KERNEL(256, 1) probe(u64 p) { u32 t = thread_id(); " +
        body + "}";
    nvrtcProgram program = nullptr;
    const char* option = "-arch=sm_90";
    std::size_t bytes = 0;
    nvrtcCreateProgram(&program, source.c_str(), "probe", 0, nullptr, nullptr);
    ASSERT_EQ(nvrtcCompileProgram(program, 1, &option), NVRTC_SUCCESS);
    nvrtcGetCUBINSize(program, &bytes);
    std::vector<char> cubin(bytes);
    nvrtcGetCUBIN(program, cubin.data());
    nvrtcDestroyProgram(&program);

    CUmodule module = nullptr;
    CUfunction function = nullptr;
    ASSERT_CUDA(cuModuleLoadData(&module, cubin.data()));
    ASSERT_CUDA(cuModuleGetFunction(&function, module, "probe"));
    bytes = sizeof memory_;
    void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &memory_, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                     CU_LAUNCH_PARAM_END};
    ASSERT_CUDA(cuLaunchKernel(function, blocks, 1, 1, threads_, 1, 1, kSharedBytes, stream,
                               nullptr, extra));
    ASSERT_CUDA(cuModuleUnload(module));
  }

  [[nodiscard]] std::vector<std::uint32_t> words() const {
    std::vector<std::uint32_t> words(kWords);
    EXPECT_EQ(cuMemcpyDtoHAsync(words.data(), memory_, kWords * sizeof words[0], nullptr),
              CUDA_SUCCESS);
    return words;
  }

  std::vector<std::uint32_t> run(const std::string& body, unsigned blocks = 1) {
    launch(body, blocks);
    return words();
  }

  CUdeviceptr memory_ = 0;
  unsigned threads_ = kThreads;
};

TEST_F(Emulator, FreshMemoryHoldsGarbage) {
  const auto got = run("if (t == 0) store1(p, load1_shared(8) - 1);");
  EXPECT_EQ(got[0], kGarbage - 1);
  EXPECT_EQ(got[1], kGarbage);
}

TEST_F(Emulator, LanesExchangeWords) {
  const auto got = run(R"(
    u32 lane = t % 32, element = lane / 4 * 8 + lane % 4 * 2;
    store4(p + t * 16, {shuffle_xor(t, 5), shuffle_idx(t, 7), any(t == 40),
                        transpose(element | (element + 1) << 16)});)");
  for (std::size_t t = 0; t < kThreads; ++t) {
    EXPECT_EQ(got[t * 4], t ^ 5);
    EXPECT_EQ(got[t * 4 + 1], t / 32 * 32 + 7);
    EXPECT_EQ(got[t * 4 + 2], t / 32);
    const std::size_t element = t % 4 * 2 * 8 + t % 32 / 4;
    EXPECT_EQ(got[t * 4 + 3], element | (element + 8) << 16);
  }
}

TEST_F(Emulator, MmaMultipliesFragments) {
  const auto got = run(R"(
    u32 g = t % 32 / 4, k = t % 4 * 2;
    auto a = [](int row, int k) { return pack_f16(row - 2 * k, row - 2 * (k + 1)); };
    auto b = [](int k, int column) { return pack_f16(k * column + 1, (k + 1) * column + 1); };
    f32x4 c = mma_f16({a(g, k), a(g + 8, k), a(g, k + 8), a(g + 8, k + 8)},
                      {b(k, g), b(k + 8, g)}, {0, 1, 2, 3});
    store4(p + t * 16, {as_u32(c.x), as_u32(c.y), as_u32(c.z), as_u32(c.w)});)");
  for (int i = 0; i < 128; ++i) {
    const int lane = i / 4, row = lane / 4 + i % 4 / 2 * 8, column = lane % 4 * 2 + i % 2;
    int want = i % 4;
    for (int k = 0; k < 16; ++k) want += (row - 2 * k) * (k * column + 1);
    EXPECT_EQ(std::bit_cast<float>(got[i]), want) << "row " << row << ", column " << column;
  }
}

TEST_F(Emulator, MmaTruncates) {
  const auto got = run(R"(
    auto sum = [](u32 a, float b, float c) {
      u32 pair = pack_f16(b, b);
      return as_u32(mma_f16({a, a, a, a}, {pair, pair}, {c, c, c, c}).x);
    };
    u32 small = pack_f16(0x1p-12f, 0x1p-12f);
    store4(p + t * 16, {sum(small, 0x1p-13f, 1), sum(small, 0x1p-14f, 1), sum(small, 0x1p-13f, 0),
                        sum(0x00010001, 1, 0x1p-40f)});)");
  EXPECT_EQ(std::bit_cast<float>(got[0]), 1 + 0x1p-21F) << "two extra bits are kept";
  EXPECT_EQ(std::bit_cast<float>(got[1]), 1) << "a third is not";
  EXPECT_EQ(std::bit_cast<float>(got[2]), 0x1p-21F);
  EXPECT_EQ(std::bit_cast<float>(got[3]), 0x1p-20F) << "a subnormal aligns as 2^-14";
}

TEST_F(Emulator, ADiscardedLineHoldsGarbage) {
  const auto got = run("store1(p + t * 4, t); sync_block(); if (t == 0) discard(p + 128);");
  for (unsigned t = 0; t < kThreads; ++t) EXPECT_EQ(got[t], t < 32 ? t : kGarbage);
}

TEST_F(Emulator, CopiesLandWhenWaitedFor) {
  const auto got = run(R"(
    store1(p + t * 4, t);
    if (t == 0) mbarrier_init(512, 1), mbarrier_init(520, 16);
    sync_block();
    if (t == 63) copy_bulk(0, p, 256, 512);
    if (t < 16) copy_async(256 + t * 16, p + t * 16), copy_arrive(520);
    mbarrier_wait(512, 0);
    mbarrier_wait(520, 0);
    store1(p + 512 + t * 4, load1_shared(t * 4) + load1_shared(256 + t * 4));)");
  for (unsigned t = 0; t < kThreads; ++t) EXPECT_EQ(got[128 + t], 2 * t);
}

TEST_F(Emulator, ABulkCopyNeedsAFenceAfterOrdinaryAccesses) {
  const auto refill = [](const std::string& between) {
    return "if (t == 0) mbarrier_init(512, 1), store1(p, 7); sync_block();" + between +
           "if (t == 0) copy_bulk(0, p, 16, 512);"
           "mbarrier_wait(512, 0); store1(p + 16 + t * 4, load1_shared(0));";
  };
  const std::string read = "if (t == 1) load1_shared(0);";
  EXPECT_EQ(run(refill(read + "sync_warp(); if (t == 0) copy_fence();"))[5], 7);
  EXPECT_EQ(run(refill(read + "if (t == 1) copy_fence(); sync_warp();"))[5], 7);
  for (const std::string& unfenced :
       {read + "if (t == 0) copy_fence(); sync_warp();",
        std::string("copy_fence(); if (t == 1) store1_shared(0, 1); sync_block();")}) {
    EXPECT_DEATH(run(refill(unfenced)), "by thread 1 with no copy_fence") << unfenced;
  }
}

TEST_F(Emulator, AnArrivalShowsWhatItsWarpDid) {
  const auto handOver = [](const std::string& beforeArrival) {
    return "if (t == 0) mbarrier_init(512, 1); sync_block();"
           "if (t < 32) { store1_shared(t * 4, t + 1);" +
           beforeArrival +
           "if (t == 0) mbarrier_arrive(512); }"
           "else mbarrier_wait(512, 0), store1(p + t * 4, load1_shared((t - 32) * 4));";
  };
  EXPECT_EQ(run(handOver("sync_warp();"))[63], 32);
  EXPECT_DEATH(run(handOver("any(true);")), "race");
}

TEST_F(Emulator, AThreadBlockVotesAfreshEachTime) {
  threads_ = 96;
  const auto got = run("store2(p + t * 8, {any_of_block(t == 70), any_of_block(t == 200)});");
  for (std::size_t t = 0; t < threads_; ++t) {
    EXPECT_EQ(got[2 * t], 1) << t;
    EXPECT_EQ(got[2 * t + 1], 0) << t;
  }
}

TEST_F(Emulator, AWarpgroupMultipliesWhatItStoredAsMatrices) {
  threads_ = 128;
  // B's element (k, column) is k + 2 * column, and warp w's A is w + 1 throughout.
  const auto multiply = [](const std::string& fence) {
    return R"(
      u32 lane = t % 32, g = lane / 4, k = t % 4 * 2, mine = pack_f16(t / 32 + 1, t / 32 + 1);
      auto b = [](int k, int column) { return pack_f16(k + 2 * column, k + 1 + 2 * column); };
      if (t < 32) store_matrices(lane * 16, {b(k, g), b(k, g + 8), b(k + 8, g), b(k + 8, g + 8)});)" +
           fence + R"(
      float sums[8];
      u32 a[4] = {mine, mine, mine, mine};
      bool some = any_of_first_warpgroup(t == 77);
      warpgroup_mma_f16(sums, a, 0, {16, 1, 16, false});
      store2(p + t * 8, {as_u32(sums[5]), some});)";
  };
  const auto got = run(multiply("copy_fence();"));
  for (std::size_t t = 0; t < threads_; ++t) {
    const std::size_t column = 8 + t % 4 * 2 + 1;
    EXPECT_EQ(std::bit_cast<float>(got[2 * t]), (t / 32 + 1) * (120 + 32 * column)) << t;
    EXPECT_EQ(got[2 * t + 1], 1);
  }
  EXPECT_DEATH(run(multiply("")), "no copy_fence");
}

TEST_F(Emulator, AWarpgroupGetsOnlyTheRegistersThatAnotherGaveUp) {
  threads_ = 256;
  const auto giving = [](const std::string& kept) {
    return "if (t < 128) set_registers<128, " + kept + ">(); else set_registers<128, 160>();" +
           "store1(p + t * 4, 1);";
  };
  EXPECT_EQ(run(giving("96"))[255], 1);
  EXPECT_DEATH(run(giving("104")), "deadlock");
}

TEST_F(Emulator, APairIsMultipliedAndAddedWithOneRounding) {
  // The product lies halfway between two halves, and only the tiny addend breaks the tie.
  const auto got = run(R"(
    u32 three = pack_f16(3, 3), odd = pack_f16(683, 683);
    store1(p, pair_fma(three, odd, pack_f16(0x1p-20f, -0x1p-20f)));
    store1(p + 4, pack_f16(2050, 2048));)");
  EXPECT_EQ(got[0], got[1]);
}

TEST_F(Emulator, BlocksRunOutOfOrder) {
  const auto got = run("if (t == 0) store1(p + 4 + block_id() * 4, atomic_add(p, 1) + 1);", 32);
  EXPECT_EQ(got[0], 31);
  EXPECT_FALSE(std::is_sorted(got.begin() + 1, got.begin() + 33));
}

TEST_F(Emulator, FaultsNameTheirCauseAndTheKernel) {
  const std::string mbarrier = "if (t == 0) mbarrier_init(512, 1); sync_block();";
  const std::pair<std::string, std::string> faults[] = {
      {"load1_plain(p + 1024);", "out-of-bounds read"},
      {"store2(p + 4, {});", "misaligned write"},
      {"load4_shared(1024);", "out-of-bounds read .* shared"},
      {"if (t) sync_block();", "deadlock"},
      {mbarrier + "mbarrier_wait(512, 0);", "deadlock"},
      {"if (t % 2) any(true); else any(false);", "divergent warp"},
      {"if (t < 32) sync_block(); else sync_block();", "divergent block"},
      {"store1_shared(t * 4, t); sync_warp(); load1_shared((t ^ 32) * 4);", "race"},
      {mbarrier + "if (t == 0) copy_bulk(0, p, 16, 512), load1_shared(0);", "nobody has waited"},
      {mbarrier + "if (t == 0) copy_bulk(0, p, 16, 512);", "copy in flight"}};
  for (const auto& [body, cause] : faults)
    EXPECT_DEATH(run(body), cause + ".*kernel probe") << body;
}

TEST_F(Emulator, AGraphRunsOnlyWhenLaunched) {
  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  ASSERT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  launch("atomic_add(p, 1);", 1, stream);
  ASSERT_CUDA(cuStreamEndCapture(stream, &graph));
  ASSERT_CUDA(cuGraphInstantiate(&executable, graph, 0));
  for (int i = 0; i < 2; ++i) ASSERT_CUDA(cuGraphLaunch(executable, stream));
  EXPECT_EQ(words()[0], kGarbage) << "nothing has waited for the stream";
  ASSERT_CUDA(cuStreamSynchronize(stream));
  EXPECT_EQ(words()[0], 2 * kThreads - 1);
  ASSERT_CUDA(cuGraphExecDestroy(executable));
  ASSERT_CUDA(cuGraphDestroy(graph));
  ASSERT_CUDA(cuStreamDestroy(stream));
}

TEST_F(Emulator, AllocatingSpoilsACapture) {
  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  CUdeviceptr more = 0;
  ASSERT_CUDA(cuStreamCreate(&stream, 0));
  ASSERT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_EQ(cuMemAlloc(&more, 16), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  ASSERT_CUDA(cuStreamDestroy(stream));
}

}  // namespace

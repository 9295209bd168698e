// The real drivers, short of running kernels. cuda:0 is the emulator, an sm_90.
#include <array>
#include <cstdlib>
#include <numeric>

#include "runtime/api/internal.h"
#include "tests/emulator/image.h"
#include "tests/runtime/expectations.h"

namespace kvx::runtime {
namespace {

TEST(Devices, ABadIdSaysWhatIsExpected) {
  kvx_device* device = nullptr;
  for (const char* id : {"", "cuda", "cuda:", "cuda:-1", "cuda:0x", "cpu:0", "vulkan:4294967296"}) {
    EXPECT_TRUE(refused(kvx_device_open(id, &device),
                        concat("unknown device '", id, "'; expected cuda:N or vulkan:N")));
  }
}

TEST(Devices, AMissingOneSaysSo) {
  kvx_device* device = nullptr;
  EXPECT_TRUE(fails(kvx_device_open("cuda:1", &device), KVX_NOT_FOUND,
                    "cannot open device cuda:1: CUDA has 1 device"));
  EXPECT_TRUE(fails(kvx_device_open("vulkan:99", &device), KVX_NOT_FOUND,
                    "cannot open device vulkan:99: Vulkan has "));
  EXPECT_EQ(device, nullptr);
}

TEST(Devices, AMissingVulkanDriverSaysSo) {
  setenv("VK_LOADER_DRIVERS_DISABLE", "*", 1);
  kvx_device* device = nullptr;
  EXPECT_TRUE(fails(kvx_device_open("vulkan:0", &device), KVX_NOT_FOUND,
                    "no Vulkan driver; to run on the CPU, do `conda create"));
  unsetenv("VK_LOADER_DRIVERS_DISABLE");
}

class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { ASSERT_TRUE(succeeds(kvx_device_open(GetParam(), &device))); }
  void TearDown() override { kvx_device_release(device); }

  kvx_device* device = nullptr;
};

TEST_P(OnDevice, BytesComeBackAndHostPointersAreRefused) {
  std::array<char, 100> sent{};
  std::array<char, 100> received{};
  std::iota(sent.begin(), sent.end(), 1);
  void* data = nullptr;
  ASSERT_TRUE(succeeds(kvx_device_allocate(device, 103, &data)));
  char* inside = static_cast<char*>(data) + 3;
  EXPECT_TRUE(succeeds(kvx_device_upload(device, inside, sent.data(), 100, nullptr)));
  EXPECT_TRUE(succeeds(kvx_device_download(device, received.data(), inside, 100, nullptr)));
  EXPECT_EQ(received, sent);
  EXPECT_TRUE(refused(kvx_device_upload(device, received.data(), sent.data(), 100, nullptr),
                      "the upload's destination"));
  kvx_device_free(device, data);
  EXPECT_TRUE(refused(kvx_device_download(device, received.data(), data, 1, nullptr),
                      "the download's source"));
}

TEST_P(OnDevice, TooMuchMemoryIsAnError) {
  void* data = nullptr;
  EXPECT_TRUE(fails(kvx_device_allocate(device, std::size_t{1} << 50, &data), KVX_OUT_OF_MEMORY,
                    "allocate 1125899906842624 bytes"));
}

TEST_P(OnDevice, ALibraryForAnotherTargetIsNeverRun) {
  kvx_library* library = nullptr;
  kvx_cache* cache = nullptr;
  kvx_device* other = nullptr;
  ASSERT_TRUE(succeeds(kvx_library_load(KVX_TEST_LIBRARIES "/good", nullptr, &library)));
  EXPECT_TRUE(fails(kvx_cache_create(library, device, nullptr, &cache), KVX_INCOMPATIBLE,
                    "needs --target " + driverOf(device).properties().target));
  EXPECT_TRUE(fails(kvx_device_open_for(library, &other), KVX_NOT_FOUND,
                    "no device can run library stamps, which was built for host"));
  kvx_library_release(library);
}

TEST_P(OnDevice, AForkedChildGetsAnErrorAndTheParentGoesOn) {
  void* data = nullptr;
  ASSERT_TRUE(succeeds(kvx_device_allocate(device, 4, &data)));
  const auto useInChild = [&] {
    constexpr const char* kCause = "before this process was forked";
    kvx_device* another = nullptr;
    const bool isRefused =
        fails(kvx_device_upload(device, data, "kvx", 4, nullptr), KVX_INVALID_STATE, kCause) &&
        fails(kvx_device_wait(device, nullptr), KVX_INVALID_STATE, kCause) &&
        fails(kvx_device_open(GetParam(), &another), KVX_INVALID_STATE, kCause);
    kvx_device_free(device, data);
    kvx_device_release(device);
    std::_Exit(isRefused ? 0 : 1);  // past LeakSanitizer, which cannot see the parent's threads
  };
  EXPECT_EXIT(useInChild(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(succeeds(kvx_device_upload(device, data, "kvx", 4, nullptr)));
}

INSTANTIATE_TEST_SUITE_P(Backends, OnDevice, testing::Values("cuda:0", "vulkan:0"));

TEST(Vulkan, KnowsWhereAnAllocationEnds) {
  const auto driver = openVulkanDriver(0);
  const auto buffer = driver->allocate(100, Memory::Device);
  EXPECT_EQ(driver->pointerProblem(buffer->address() + 40, 60), "");
  EXPECT_TRUE(says(driver->pointerProblem(buffer->address() + 40, 61), "ends after 60"));
}

TEST(Cuda, PrefersTheNewestCubinAndThenTheNewestPtx) {
  const auto driver = openCudaDriver(0);
  const auto rank = [&](const char* target, bool cubin) {
    return driver->suitability({.target = target, .binary = {cubin ? "" : nullptr}, .ptx = {""}});
  };
  EXPECT_GT(rank("sm_90", true), rank("sm_90", false));
  EXPECT_GT(rank("sm_90", false), rank("sm_89", true));
  EXPECT_GT(rank("sm_89", true), rank("sm_80", true));
  EXPECT_GT(rank("sm_80", true), 0);
  EXPECT_GT(rank("sm_90a", true), 0);
  for (const char* target : {"sm_120", "sm_80a", "vulkan"}) EXPECT_EQ(rank(target, true), 0);
}

TEST(Cuda, ADriverOlderThanThePtxTakesTheCubin) {
  const std::string body = "90\nKVX_KERNEL(32, 1) entry() {}";
  const std::string cubin = emulator::kCubinTag + body;
  const std::string ptx = emulator::kPtxTag + body;
  kvx_abi_kernel kernel{
      .target = "sm_90", .entry = "entry", .binary = {cubin.c_str()}, .ptx = {ptx.c_str()}};
  const auto driver = openCudaDriver(0);
  setenv("KVX_EMULATOR_OLD_DRIVER", "1", 1);
  EXPECT_TRUE(succeeds(guarded([&] { driver->load(kernel); })));
  kernel.binary = {};
  EXPECT_TRUE(fails(guarded([&] { driver->load(kernel); }), KVX_INCOMPATIBLE,
                    "load kernel entry for sm_90 with the driver of CUDA"));
  unsetenv("KVX_EMULATOR_OLD_DRIVER");
  EXPECT_TRUE(succeeds(guarded([&] { driver->load(kernel); })));
}

}  // namespace
}  // namespace kvx::runtime

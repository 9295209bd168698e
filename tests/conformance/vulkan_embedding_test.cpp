// kvx on an engine's own device, buffers and command buffers, and the path that it takes there.
#include <gmock/gmock.h>
#include <unistd.h>

#include <format>

#include "tests/conformance/exercise.h"
#include "tests/conformance/vulkan_engine.h"
#include "tests/support/process.h"

namespace kvx::conformance {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

using VulkanEmbedding = OnVulkan;

void recordSteps(CheckedCache& cache, std::vector<StepTensors>& tensors, VkCommandBuffer commands) {
  for (int layer = 0; layer < std::ssize(tensors); ++layer) {
    const kvx_step step = tensors[layer].describe(layer);
    must(kvx_cache_step(cache.handle(), &step, commands));
  }
}

std::string targetOfDevice() {
  kvx_device_info info{.struct_size = sizeof info};
  must(kvx_device_get_info(device(), &info));
  return info.target;
}

// For a test about one target, whichever the run is for.
class CompilingFor {
 public:
  explicit CompilingFor(std::string target)
      : usual_(std::exchange(environment.target, std::move(target))) {}
  ~CompilingFor() { environment.target = usual_; }

 private:
  std::string usual_;
};

TEST_F(VulkanEmbedding, TheNeedsGiveTheSamePathAsKvxsOwnDevice) {
  const std::string own = targetOfDevice();
  const Engine engine;
  must(engine.status());
  EXPECT_EQ(targetOfDevice(), own);
  EXPECT_THAT(kvx_vulkan_needs_features(engine.needs()),
              AllOf(HasSubstr("shaderInt64,"), HasSubstr("bufferDeviceAddress")));
  if (!environment.onCpu) return;
  const char* bits = std::getenv("LP_NATIVE_VECTOR_WIDTH");
  // lavapipe's matrices serve kvx with subgroups of 8, which it has by default, or more.
  const bool hasMatrices = !bits || std::stoi(bits) >= 256;
  EXPECT_EQ(kvx_vulkan_needs_extensions(engine.needs()),
            std::string("VK_EXT_subgroup_size_control") +
                (hasMatrices ? ",VK_KHR_cooperative_matrix" : ""));
  if (bits) EXPECT_THAT(spy.pinnedSubgroups, testing::ElementsAre(std::stoi(bits) / 32));
}

// Each opening checks the lanes anew.
TEST_F(VulkanEmbedding, ADeviceKeepsItsPathHoweverOftenItIsOpened) {
  for (int round = 0; round < sized(2, 14); ++round) {
    kvx_device* opened = nullptr;
    must(kvx_device_open(environment.deviceId.c_str(), &opened));
    const std::shared_ptr<kvx_device> owner(opened, kvx_device_release);
    kvx_device_info info{.struct_size = sizeof info};
    must(kvx_device_get_info(opened, &info));
    ASSERT_EQ(info.target, targetOfDevice()) << round;
  }
}

TEST_F(VulkanEmbedding, StepsRunWhenTheirCommandBufferIsSubmitted) {
  Engine engine({.limits = R"("maxSubmitWork": 1000000)"});
  for (const Spec& spec : {shortKivi(), smallEvicting("h2o")}) {
    CheckedCache cache(spec, {.kv_heads = 1});
    Sequence& sequence = cache.create();
    for (const int tokens : {70, 1, 3}) {
      const Batch batch = {{sequence, tokens}};
      std::vector<StepTensors> tensors = cache.tensorsFor(batch);
      cache.check(batch, tensors, [&] {
        must(cache.plan(batch));
        spy.submits = 0;
        engine.submit(engine.record([&](VkCommandBuffer commands) {
          recordSteps(cache, tensors, commands);
          const kvx_step again = tensors[0].describe(0);
          EXPECT_EQ(kvx_cache_step(cache.handle(), &again, commands), KVX_INVALID_STATE);
          EXPECT_EQ(kvx_device_wait(device(), commands), KVX_INVALID_STATE);
        }));
        EXPECT_EQ(spy.submits, 0);
      });
    }
    EXPECT_THAT(cache.stats().schedule_reason, testing::Not(HasSubstr("pinned")));
  }
}

TEST_F(VulkanEmbedding, AReusableCommandBufferServesLaterPlans) {
  Engine engine({.limits = R"("maxSubmitWork": 1000000)"});
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  std::vector<StepTensors> tensors = cache.tensorsFor({{sequence, 60}});
  VkCommandBuffer recorded = VK_NULL_HANDLE;
  // The first plan is cut into slices, which the command buffer must not hold on to.
  for (const int tokens : {60, 1, 2, 1, 40}) {
    const Batch batch = {{sequence, tokens}};
    cache.check(batch, tensors, [&] {
      must(cache.plan(batch));
      if (!recorded) {
        recorded = engine.record([&](VkCommandBuffer commands) {
          must(kvx_vulkan_set_reusable(device(), commands, 1));
          recordSteps(cache, tensors, commands);
        });
      }
      engine.submit(recorded);
    });
  }
  cache.read(sequence);
}

TEST_F(VulkanEmbedding, ThePoolCanLieInTheEnginesBuffer) {
  constexpr std::size_t kBytes = 16 << 20;
  Engine engine;
  VkBuffer buffer = engine.createBuffer(kBytes);
  void* data = nullptr;
  must(kvx_vulkan_buffer_register(device(), buffer, kBytes, &data));
  void* again = nullptr;
  EXPECT_EQ(kvx_vulkan_buffer_register(device(), buffer, 16, &again), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), HasSubstr("overlaps"));

  using Room = std::pair<void*, std::size_t>;
  Room room{data, kBytes};
  const kvx_allocator allocator{.struct_size = sizeof allocator,
                                .user = &room,
                                .allocate = [](void* user, std::size_t bytes) -> void* {
                                  auto& [next, left] = *static_cast<Room*>(user);
                                  if (!std::align(256, bytes, next, left)) return nullptr;
                                  left -= bytes;
                                  return std::exchange(next, static_cast<std::byte*>(next) + bytes);
                                },
                                .free = [](void*, void*, std::size_t) {}};
  {
    CheckedCache cache(shortKivi(), {.kv_heads = 1, .allocator = &allocator});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 100}});
    cache.step({{sequence, 1}});
    EXPECT_GE(kBytes - room.second, cache.stats().reserved_bytes);
  }
  std::uint32_t word = 0;
  must(kvx_device_download(device(), &word, data, sizeof word, nullptr));
  must(kvx_vulkan_buffer_unregister(device(), data));
  EXPECT_EQ(kvx_device_download(device(), &word, data, sizeof word, nullptr), KVX_INVALID_ARGUMENT);
  EXPECT_EQ(kvx_vulkan_buffer_unregister(device(), data), KVX_INVALID_ARGUMENT);
}

TEST_F(VulkanEmbedding, AFeatureThatIsLeftOffIsNamed) {
  {
    const Engine engine({.changeFeatures = [](auto& on) { on.timelineSemaphore = VK_FALSE; }});
    EXPECT_EQ(engine.status(), KVX_INCOMPATIBLE);
    EXPECT_THAT(kvx_last_error(), HasSubstr("the VkDevice was made without timelineSemaphore"));
  }
  const Engine engine({.changeFeatures = [](auto& on) { on.shaderFloat16 = VK_FALSE; }});
  const CompilingFor both("vulkan-portable,vulkan-packed");
  CheckedCache cache(shortKivi(kSmallModel), {.kv_heads = 1});
  cache.step({{cache.create(), 2}});
  EXPECT_STREQ(cache.stats().target, "vulkan-portable");
  EXPECT_THAT(cache.stats().target_reason,
              HasSubstr("not vulkan-packed: the VkDevice was made without shaderFloat16"));
}

// Device scope is invalid in any module once the memory model is on without it.
TEST_F(VulkanEmbedding, AnEngineMayTurnOnTheMemoryModel) {
  {
    const Engine engine({.changeFeatures = [](auto& on) {
      on.vulkanMemoryModel = VK_TRUE;
      on.vulkanMemoryModelDeviceScope = VK_FALSE;
    }});
    EXPECT_EQ(engine.status(), KVX_INCOMPATIBLE);
    EXPECT_THAT(kvx_last_error(), HasSubstr("but without vulkanMemoryModelDeviceScope"));
  }
  const Engine engine({.changeFeatures = [](auto& on) { on.vulkanMemoryModel = VK_TRUE; }});
  must(engine.status());
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  cache.step({{cache.create(), 2}});
}

TEST_F(VulkanEmbedding, ABf16ModelTakesTheBestPathThatMultipliesIt) {
  const std::string best = targetOfDevice();
  const CompilingFor all("vulkan");
  CheckedCache cache(shortKivi({.qHeads = 2, .kvHeads = 1, .keyDim = 32, .type = Type::BF16}));
  cache.step({{cache.create(), 2}});
  const bool isPassedOver = best == "vulkan-matrix" && !matricesTakeBf16();
  EXPECT_EQ(cache.stats().target, isPassedOver ? "vulkan-cooperative-16x16x16-32" : best);
  if (isPassedOver) {
    EXPECT_THAT(cache.stats().target_reason,
                testing::ContainsRegex("not vulkan-matrix: the device lacks .*BFloat16"));
  }
}

TEST_F(VulkanEmbedding, ADeviceThatFailsItsCheckTakesTheNextPath) {
  const Engine engine({.boastsOfMatrices = true});
  const CompilingFor both("vulkan-portable,vulkan-packed");
  const CheckedCache cache(shortKivi(kSmallModel));
  if (environment.onCpu) {
    EXPECT_EQ(targetOfDevice(), "vulkan-packed");
  } else {  // it has paths that the library lacks
    EXPECT_THAT(targetOfDevice(), testing::AnyOf(HasSubstr("cooperative"), "vulkan-subgroup"));
  }
  EXPECT_STREQ(cache.stats().target, "vulkan-packed");
  EXPECT_THAT(cache.stats().target_reason, HasSubstr("not vulkan-matrix: its check could not run"));
}

TEST_F(VulkanEmbedding, BadOptionsAreNamed) {
  kvx_device* const own = device();
  const Engine engine;
  const auto refusal = [&](void (*change)(kvx_vulkan_options&)) {
    kvx_vulkan_options options = engine.options();
    change(options);
    kvx_device* opened = nullptr;
    EXPECT_EQ(kvx_vulkan_device_open(&options, &opened), KVX_INVALID_ARGUMENT);
    return std::string(kvx_last_error());
  };
  EXPECT_THAT(refusal([](auto& o) { o.instance = nullptr; }), HasSubstr("instance is NULL"));
  EXPECT_THAT(refusal([](auto& o) { o.create_info = nullptr; }), HasSubstr("create_info is NULL"));
  EXPECT_THAT(refusal([](auto& o) { o.queue_index = 1; }), HasSubstr("queue 1 of family 0"));
  EXPECT_THAT(refusal([](auto& o) { o.unlock_queue = nullptr; }), HasSubstr("or neither"));
  EXPECT_EQ(kvx_vulkan_buffer_unregister(own, nullptr), KVX_INVALID_ARGUMENT);
  EXPECT_THAT(kvx_last_error(), HasSubstr("was not opened with kvx_vulkan_device_open"));
}

TEST_F(VulkanEmbedding, PipelinesAreKeptOnDiskUnlessDamaged) {
  const std::filesystem::path folder =
      std::format("{}kvx-pipelines-{}", testing::TempDir(), getpid());
  const auto offered = [&] {
    const Engine engine({.pipelineFolder = folder});
    const CheckedCache cache(shortKivi());
    EXPECT_GE(spy.savedPipelineBytes.size(), 4U);
    return spy.savedPipelineBytes;
  };
  EXPECT_THAT(offered(), Each(0U));
  EXPECT_THAT(offered(), Each(testing::Gt(0U)));
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    std::string bytes = support::readFile(file);
    ++bytes.back();
    support::writeFile(file, bytes);
  }
  EXPECT_THAT(offered(), Each(0U));
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace kvx::conformance

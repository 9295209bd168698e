// The Vulkan driver's judgements: of paths, descriptions, features, memory types
// and the checks' answers.
#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>

#include "abi/vulkan/description.h"
#include "runtime/device/vulkan/features.h"
#include "runtime/device/vulkan/memory.h"
#include "runtime/device/vulkan/pipelines.h"
#include "runtime/device/vulkan/self_check.h"
#include "runtime/error.h"
#include "tests/runtime/expectations.h"

namespace kvx::runtime::vulkan {
namespace {

Capabilities described(const std::string& members) {
  return parseDescription(R"({"version": 1, )" + members + "}", "it");
}

TEST(VulkanPaths, EachNeedsAllOfThePlainerOnes) {
  for (const PathTarget& target : rankPaths({})) EXPECT_EQ(obstacleTo(target, {}), "");
  const Capabilities noHalves = described(R"("shaderFloat16": false)");
  EXPECT_EQ(obstacleTo(Path::Portable, noHalves), "");
  EXPECT_EQ(obstacleTo(Path::Packed, noHalves), "the device lacks shaderFloat16");
  EXPECT_EQ(obstacleTo(Path::Matrix, noHalves), "the device lacks shaderFloat16");
  EXPECT_EQ(obstacleTo(Path::Matrix, {.halvesFault = "flushes"}), "flushes");
  EXPECT_TRUE(says(obstacleTo(Path::Matrix, described(R"("subgroupSizes": [16, 64])")), "of 32"));

  const Capabilities noBfloat16 = described(R"("matrix16x16x16BFloat16": false)");
  EXPECT_EQ(obstacleTo(Path::Matrix, noBfloat16), "");
  EXPECT_EQ(obstacleToBfloat16(noBfloat16), "the device lacks matrix16x16x16BFloat16");
  EXPECT_TRUE(usefulFeatures(noBfloat16).has(Feature::cooperativeMatrix));
  EXPECT_FALSE(usefulFeatures(noBfloat16).has(Feature::shaderBFloat16Type));
}

std::string bestTargetOf(const Capabilities& device) {
  for (const PathTarget& target : rankPaths(device)) {
    if (obstacleTo(target, device).empty()) return target.name();
  }
  return "none";
}

TEST(VulkanPaths, ADeviceTakesAShapeAndASubgroupThatItHas) {
  const auto best = [](const std::string& shapes, const std::string& sizes) {
    return bestTargetOf(described(R"("matrix16x8x16Float16": false, "matrixShapes": )" + shapes +
                                  R"(, "subgroupSizes": )" + sizes));
  };
  EXPECT_EQ(best("[[16, 16, 16]]", "[32, 64]"), "vulkan-cooperative-16x16x16-32");
  EXPECT_EQ(best("[[16, 16, 16]]", "[64]"), "vulkan-cooperative-16x16x16-64");
  EXPECT_EQ(best("[[8, 8, 32], [8, 8, 16]]", "[8, 16, 32]"), "vulkan-cooperative-8x8x16-8");
  EXPECT_EQ(best("[[8, 16, 16]]", "[16, 32]"), "vulkan-cooperative-8x16x16-16");
  EXPECT_EQ(best("[[8, 8, 32]]", "[32, 64]"), "vulkan-subgroup");
  EXPECT_EQ(best("[]", "[8, 16, 32]"), "vulkan-packed");
  EXPECT_EQ(best("[]", "[64]"), "vulkan-packed");

  Capabilities cpu = described(R"("matrixShapes": [[8, 8, 8]], "subgroupSizes": [8])");
  EXPECT_EQ(bestTargetOf(cpu), "vulkan-cooperative-8x8x8-8");
  cpu.isCpu = true;
  EXPECT_EQ(bestTargetOf(cpu), "vulkan-packed");
}

TEST(VulkanPaths, ATargetIsFoundByItsName) {
  for (const PathTarget& target : rankPaths({}))
    EXPECT_EQ(PathTarget::named(target.name()), target);
  for (const char* name : {"vulkan-cooperative-16x16x16", "vulkan-cooperative-16x16x16-4",
                           "vulkan-cooperative-4x4x4-32", "vulkan-packed-32", "sm_90"}) {
    EXPECT_FALSE(PathTarget::named(name)) << name;
  }
}

TEST(VulkanPaths, APinnedSubgroupLeavesNoLaneIdle) {
  const Capabilities radeon = described(R"("subgroupSizes": [32, 64])");
  EXPECT_EQ(subgroupSizeFor(128, 64, radeon), 64U);
  EXPECT_EQ(subgroupSizeFor(96, 64, radeon), 32U);
  EXPECT_EQ(subgroupSizeFor(32, 64, described(R"("subgroupSizes": [64])")), 64U);
  EXPECT_EQ(subgroupSizeFor(256, 16, described(R"("subgroupSizes": [8, 16, 32])")), 8U);
  EXPECT_EQ(subgroupSizeFor(64, 64, described(R"("subgroupSizeControl": false)")), 0U);
}

TEST(VulkanDescription, ReadsAsPeopleSaveItAndOnlyTakesAway) {
  const Capabilities saved = parseDescription(
      "\xEF\xBB\xBF{\r\n\"version\": 1, \"note\": [], \"name\": null, \"maxBufferSize\": null,\r\n"
      "\"memorySize\": 5, \"maxComputeWorkGroupCount\": 9, \"shaderFloat16\": true}\r\n",
      "it");
  Capabilities device = described(
      R"("maxComputeWorkGroupCount": 7, "shaderFloat16": false, "matrixShapes": [[8, 8, 8]])");
  impose(saved, device);
  EXPECT_EQ(device.memorySize, 5U);
  EXPECT_EQ(device.maxComputeWorkGroupCount, 7U);
  EXPECT_EQ(device.maxBufferSize, kUnlimited);
  EXPECT_FALSE(device.features.has(Feature::shaderFloat16));
  EXPECT_EQ(parseDescription(printDescription(device), "it").tileShapes.count(), 1U);
  EXPECT_EQ(printDescription(parseDescription(printDescription(device), "it")),
            printDescription(device));
}

TEST(VulkanDescription, AMistakeIsNamed) {
  const auto parse = [](const std::string& text) {
    return guarded([&] { parseDescription(text, "it"); });
  };
  EXPECT_TRUE(refused(parse(R"({"version": 1)"), "it: truncated"));
  EXPECT_TRUE(refused(parse("[]"), "it is not a JSON object"));
  EXPECT_TRUE(refused(parse(std::string(500'000, '[') + std::string(500'000, ']')),
                      "it: nested more than 16"));
  EXPECT_TRUE(refused(parse("{}"), "no valid \"version\""));
  EXPECT_TRUE(refused(parse(R"({"version": 2})"), "has version 2, but this kvx reads version 1"));
  for (const char* member :
       {R"("maxBufferSize": 4096)", R"("memorySize": -1)", R"("memorySize": "1")",
        R"("memorySize": 1e30)", R"("subgroupSizes": [48])", R"("subgroupSizes": 64)",
        R"("matrixShapes": [16, 16, 16])", R"("matrixShapes": [[16, 16]])", R"("unifiedMemory": 1)",
        R"("name": 1)"}) {
    const std::string key(member + 1, std::string_view(member).find('"', 1) - 1);
    EXPECT_TRUE(refused(guarded([&] { described(member); }), "it: " + key + " must"));
  }
}

std::vector<VkStructureType> chainOf(const VkDeviceCreateInfo& info) {
  std::vector<VkStructureType> types;
  for (const auto* link = static_cast<const VkBaseInStructure*>(info.pNext); link;
       link = link->pNext) {
    types.push_back(link->sType);
  }
  return types;
}

TEST(VulkanFeatures, JoinTheEnginesOwnWithoutRepeatingAStructure) {
  const VkPhysicalDeviceFeatures core{.shaderFloat64 = VK_TRUE};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceShaderFloat16Int8Features halves{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES, &v13};
  const std::array extensions{"VK_KHR_swapchain", "VK_KHR_cooperative_matrix"};
  VkDeviceCreateInfo info{.pNext = &halves,
                          .enabledExtensionCount = extensions.size(),
                          .ppEnabledExtensionNames = extensions.data(),
                          .pEnabledFeatures = &core};
  EXPECT_EQ(obstacleTo(Path::Portable, {.disabled = disabledBy(info)}),
            "the VkDevice was made without shaderInt64");

  FeatureRequest request(usefulFeatures({}));
  request.addTo(info);
  const std::vector<VkStructureType> chain = chainOf(info);
  request.addTo(info);
  EXPECT_EQ(chainOf(info), chain);
  EXPECT_EQ(obstacleToBfloat16({.disabled = disabledBy(info)}), "");
  EXPECT_TRUE(halves.shaderFloat16 && v13.subgroupSizeControl && v13.computeFullSubgroups);
  EXPECT_EQ(std::ranges::count(chain, halves.sType), 1);
  EXPECT_EQ(
      std::ranges::count(chain, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES),
      0);
  EXPECT_EQ(info.enabledExtensionCount, 4U);
  EXPECT_STREQ(info.ppEnabledExtensionNames[0], "VK_KHR_swapchain");

  // Vulkan allows the core features in one place only.
  EXPECT_EQ(info.pEnabledFeatures, nullptr);
  const auto* link = static_cast<const VkBaseInStructure*>(info.pNext);
  while (link->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2) link = link->pNext;
  EXPECT_TRUE(reinterpret_cast<const VkPhysicalDeviceFeatures2*>(link)->features.shaderFloat64);

  info.enabledExtensionCount = 1;
  EXPECT_TRUE(says(obstacleTo(Path::Matrix, {.disabled = disabledBy(info)}), "cooperativeMatrix"));
}

TEST(VulkanMemory, OnlyUnifiedMemoryIsMappedOrTakenFromEveryHeap) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  constexpr VkMemoryPropertyFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const VkPhysicalDeviceMemoryProperties memory{
      6,
      {{0, 1},
       {kLocal, 0},
       {kMapped, 1},
       {kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 1},
       {kLocal | kMapped, 2},
       {kLocal | VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD, 0}}};
  using Types = std::vector<std::uint32_t>;
  EXPECT_EQ(memoryTypesFor(Memory::Device, /*isUnified=*/false, memory), Types{1});
  EXPECT_EQ(memoryTypesFor(Memory::Device, /*isUnified=*/true, memory), Types({4, 2, 3, 1}));
  EXPECT_EQ(memoryTypesFor(Memory::HostVisible, /*isUnified=*/false, memory), Types({3, 2, 4}));
}

TEST(VulkanPipelineFiles, TheLeastRecentlyUsedGoAndOthersFilesStay) {
  const ScratchFolder scratch;
  const PipelineFiles files(scratch.path, {.files = 2});
  files.write("first", "one\n");
  files.write("second", "two");
  for (const auto& file : std::filesystem::directory_iterator(scratch.path)) {
    std::filesystem::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
  }
  std::ofstream(scratch.path / "notes") << "mine";
  EXPECT_EQ(files.read("first"), "one\n");
  files.write("third", "three");
  EXPECT_EQ(files.read("first") + files.read("second") + files.read("third"), "one\nthree");
  EXPECT_TRUE(std::filesystem::exists(scratch.path / "notes"));

  const PipelineFiles unwritable(scratch.path / "notes" / "below", {});
  unwritable.write("first", "one");
  EXPECT_EQ(unwritable.read("first"), "");
}

TEST(VulkanPipelines, AModuleSaysWhetherItUsesBfloat16) {
  const std::vector<std::uint32_t> halves{
#include "runtime/device/vulkan/check_matrix_f16.inc"
  };
  const std::vector<std::uint32_t> bfloats{
#include "runtime/device/vulkan/check_matrix_bf16.inc"
  };
  EXPECT_FALSE(usesBfloat16({halves.data(), halves.size() * 4}));
  EXPECT_TRUE(usesBfloat16({bfloats.data(), bfloats.size() * 4}));
}

float widen(Operands operands, std::uint16_t bits) {
  if (operands == Operands::BFloat16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  return static_cast<float>(std::bit_cast<_Float16>(bits));
}

TEST(VulkanSelfCheck, HalvesMustKeepSubnormalsAndInfinities) {
  std::vector<float> widened(kHalves);
  for (std::uint32_t bits = 0; bits < kHalves; ++bits)
    widened[bits] = widen(Operands::Float16, bits);
  EXPECT_EQ(judgeHalves(widened), "");
  widened[0x7c00] = 65536;
  EXPECT_TRUE(says(judgeHalves(widened), "inf to 65536"));
  widened[0x3ff] = 0;
  EXPECT_TRUE(says(judgeHalves(widened), "flushes f16 subnormals"));
}

TEST(VulkanSelfCheck, SumsMustKeepSubnormalsAndProductsBeFused) {
  std::vector<PairAnswer> answers = askArithmetic(*openVulkanDriver(0));
  // A device may flush and round as it likes, but for ordinary numbers: (1 + 2^-10) twice.
  for (const PairAnswer& answer : answers) ASSERT_EQ(answer.sum >> 16, 0x4001);

  for (int thread = 0; thread < std::ssize(answers); ++thread) {
    const auto bits = [](float x) {
      return std::bit_cast<std::uint16_t>(static_cast<_Float16>(x));
    };
    answers[thread] = {bits(static_cast<float>(thread - 8) * 0x1p-24F),
                       std::uint32_t{bits(0x1p-20F)} << 16};
  }
  EXPECT_EQ(judgeArithmetic(answers), "");
  answers.back().fused = 0;
  EXPECT_TRUE(says(judgeArithmetic(answers), "does not fuse"));
  answers.front().sum = 0;
  EXPECT_TRUE(says(judgeArithmetic(answers), "subnormals do not survive"));
}

// A device whose lanes each hold a row's pair of A, the pair 8 further on, and then both again from
// 8 rows below, as NVIDIA's do; and its ways of being otherwise.
struct MatrixDevice {
  bool rowsFirst = false;  // as mma.sync has its registers
  bool flushes = false;
  bool ignoresC = false;

  [[nodiscard]] std::vector<LaneAnswer> answer(Operands operands) const {
    const std::vector<LaneQuestion> lanes = matrixQuestions(operands);
    std::vector<LaneAnswer> answers(lanes.size());
    for (std::size_t thread = 0; thread < lanes.size(); ++thread) {
      const LaneQuestion* subgroup = &lanes[thread / 32 * 32];
      for (std::size_t index = 0; index < 4; ++index) {
        const std::size_t row = thread % 32 / 4 + index / 2 * 8;
        const std::size_t column = thread % 4 * 2 + index % 2;
        float sum = ignoresC ? 0 : lanes[thread].c.at(index);
        for (std::size_t k = 0; k < 16; ++k) {
          const std::size_t pair = rowsFirst ? row / 8 + k / 8 * 2 : row / 8 * 2 + k / 8;
          const float a = widen(operands, subgroup[row % 8 * 4 + k % 8 / 2].a.at(2 * pair + k % 2));
          const float b = widen(operands, subgroup[column * 4 + k % 8 / 2].b.at(k / 8 * 2 + k % 2));
          sum += flushes && a < 0x1p-14F ? 0 : a * b;
        }
        answers[thread].at(index) = sum;
      }
    }
    return answers;
  }
};

TEST(VulkanSelfCheck, OnlyTheExpectedMatricesPass) {
  for (const Operands operands : {Operands::Float16, Operands::BFloat16}) {
    const auto judge = [&](MatrixDevice device) {
      return judgeMatrices(operands, device.answer(operands));
    };
    EXPECT_EQ(judge({}), "");
    EXPECT_TRUE(says(judge({.rowsFirst = true}), "among its lanes in another way"));
    EXPECT_TRUE(says(judge({.ignoresC = true}), "among its lanes in another way"));
    EXPECT_TRUE(says(judge({.flushes = true}), "subnormals do not survive"));
    const std::vector<LaneAnswer> right = MatrixDevice().answer(operands);
    for (std::size_t thread = 1; thread < right.size(); ++thread) {
      std::vector<LaneAnswer> swapped = right;
      std::swap(swapped[thread], swapped[thread - 1]);
      EXPECT_NE(judgeMatrices(operands, swapped), "") << thread;
    }
  }
}

}  // namespace
}  // namespace kvx::runtime::vulkan

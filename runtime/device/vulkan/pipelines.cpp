#include "runtime/device/vulkan/pipelines.h"

#include "abi/paged_abi.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

// Every device has 128 bytes. Only a paged library needs the 256 that Vulkan 1.4 promises.
constexpr std::uint32_t kPushConstantBytes = 256;
static_assert(sizeof(kvx_abi_step_args) <= 128);
static_assert(sizeof(kvx_abi_paged_step_args) <= kPushConstantBytes);

struct VulkanKernel : Kernel {
  explicit VulkanKernel(const LogicalDevice& device) : pipeline(device) {}

  Owned<VkPipeline, &LogicalDevice::vkDestroyPipeline> pipeline;
};

std::string contentsOf(const LogicalDevice& device, VkPipelineCache cache) {
  std::size_t bytes = 0;
  if (device.vkGetPipelineCacheData(device.handle, cache, &bytes, nullptr) != VK_SUCCESS) return {};
  std::string data(bytes, '\0');
  const VkResult result = device.vkGetPipelineCacheData(device.handle, cache, &bytes, data.data());
  data.resize(result == VK_SUCCESS ? bytes : 0);
  return data;
}

}  // namespace

// A module's capabilities follow its header.
bool usesBfloat16(const kvx_abi_image& module) {
  constexpr std::size_t kHeaderWords = 5;
  constexpr std::uint32_t kOpCapability = 2 << 16 | 17;  // with its length in words
  constexpr std::uint32_t kBFloat16TypeKhr = 5116;
  const std::span words(static_cast<const std::uint32_t*>(module.data), module.bytes / 4);
  for (std::size_t at = kHeaderWords; at + 1 < words.size() && words[at] == kOpCapability;
       at += 2) {
    if (words[at + 1] == kBFloat16TypeKhr) return true;
  }
  return false;
}

Pipelines::Pipelines(const LogicalDevice& device, const PhysicalDevice& physical,
                     std::filesystem::path folder)
    : device_(device), physical_(physical), files_(std::move(folder), {}), layout_(device) {
  const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                  std::min(kPushConstantBytes, physical.maxPushConstantBytes)};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &range};
  layout_.create(device.vkCreatePipelineLayout, info, "create a pipeline layout");
}

// Where a subgroup is not a warp, only a step has any use for it.
std::uint32_t lanesNeededBy(const kvx_abi_kernel& kernel) {
  const std::uint32_t own = PathTarget::named(kernel.target).value().lanes;
  const bool usesSubgroups =
      own == kMatrixLanes || (own > 0 && kernel.role == KVX_ABI_STEP && kernel.threads % own == 0);
  return usesSubgroups ? own : 0;
}

std::unique_ptr<Kernel> Pipelines::load(const kvx_abi_kernel& kernel) const {
  const std::string action = concat("load kernel ", kernel.entry);
  Owned<VkShaderModule, &LogicalDevice::vkDestroyShaderModule> module(device_);
  const VkShaderModuleCreateInfo code{
      .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
      .codeSize = kernel.binary.bytes,
      .pCode = static_cast<const std::uint32_t*>(kernel.binary.data)};
  module.create(device_.vkCreateShaderModule, code, action.c_str());

  const std::uint32_t own = lanesNeededBy(kernel);
  const bool usesSubgroups = own > 0;
  const std::uint32_t lanes =
      usesSubgroups
          ? own
          : subgroupSizeFor(kernel.threads, physical_.usualSubgroupSize, physical_.capabilities);
  const bool isPinned = kernel.threads <= std::uint64_t{lanes} * physical_.maxSubgroupsInBlock;
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = lanes};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .pNext = isPinned || usesSubgroups ? &size : nullptr,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module.get(),
                .pName = kernel.entry},
      .layout = layout_.get()};
  if (usesSubgroups) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }

  std::string key(physical_.pipelineIdentity.begin(), physical_.pipelineIdentity.end());
  key += concat(physical_.capabilities.name, physical_.driverVersion, lanes);
  key.append(static_cast<const char*>(kernel.binary.data), kernel.binary.bytes);
  const std::string saved = files_.read(key);
  Owned<VkPipelineCache, &LogicalDevice::vkDestroyPipelineCache> cache(device_);
  const VkPipelineCacheCreateInfo initial{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                          .initialDataSize = saved.size(),
                                          .pInitialData = saved.data()};
  cache.create(device_.vkCreatePipelineCache, initial, action.c_str());

  auto loaded = std::make_unique<VulkanKernel>(device_);
  const auto createOne = [&](VkDevice device, auto... rest) {
    return device_.vkCreateComputePipelines(device, cache.get(), 1, rest...);
  };
  loaded->pipeline.create(createOne, info, action.c_str());
  // The pipeline cache grows only if the driver had to compile.
  if (const std::string now = contentsOf(device_, cache.get()); now.size() > saved.size()) {
    files_.write(key, now);
  }
  return loaded;
}

void Pipelines::dispatch(VkCommandBuffer buffer, const Kernel& kernel, std::uint32_t blocks,
                         std::span<const std::byte> arguments) const {
  device_.vkCmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE,
                            static_cast<const VulkanKernel&>(kernel).pipeline.get());
  device_.vkCmdPushConstants(buffer, layout_.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                             arguments.size(), arguments.data());
  device_.vkCmdDispatch(buffer, blocks, 1, 1);
}

}  // namespace kvx::runtime::vulkan

// Turns SPIR-V into pipelines, and records their dispatches.
#pragma once

#include <span>

#include "runtime/device/vulkan/physical_device.h"
#include "runtime/device/vulkan/pipeline_files.h"

namespace kvx::runtime::vulkan {

bool usesBfloat16(const kvx_abi_image& module);

// The subgroup size that a kernel must run with; 0 if any will do.
std::uint32_t lanesNeededBy(const kvx_abi_kernel& kernel);

class Pipelines {
 public:
  Pipelines(const LogicalDevice& device, const PhysicalDevice& physical,
            std::filesystem::path folder);

  [[nodiscard]] std::unique_ptr<Kernel> load(const kvx_abi_kernel& kernel) const;
  void dispatch(VkCommandBuffer buffer, const Kernel& kernel, std::uint32_t blocks,
                std::span<const std::byte> arguments) const;

 private:
  const LogicalDevice& device_;
  const PhysicalDevice& physical_;
  PipelineFiles files_;
  Owned<VkPipelineLayout, &LogicalDevice::vkDestroyPipelineLayout> layout_;
};

}  // namespace kvx::runtime::vulkan

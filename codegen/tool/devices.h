// The devices that are present or described, and the targets that they call for.
#pragma once

#include <string>
#include <vector>

#include "codegen/target.h"
#include "runtime/vulkan/capabilities.h"

namespace kvx::gen {

using VulkanDevice = runtime::vulkan::Capabilities;

// "sm_90" or the like, for each GPU.
std::vector<std::string> presentCudaTargets();
// Those that kvx can use. These two throw on a bad description.
std::vector<VulkanDevice> presentVulkanDevices();
// `name` is "vulkan:N", a shipped description's name, or a file.
VulkanDevice findVulkanDevice(const std::string& name);

// Of the paths that any of the devices could take, the portable one first.
std::vector<std::string> targetNamesFor(llvm::ArrayRef<VulkanDevice> devices);
// Keeps a Vulkan target's blocks within the limits of all the devices.
void fitTo(llvm::ArrayRef<VulkanDevice> devices, Target& target);

// Opens each device present, and says which path it takes and why.
std::string listDevices();
std::string listPaths(const VulkanDevice& described);

}  // namespace kvx::gen

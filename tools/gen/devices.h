// The devices that are present or described, and the targets that they call for.
#pragma once

#include <string>
#include <vector>

#include "abi/vulkan/capabilities.h"
#include "codegen/targets/target.h"

namespace kvx::gen {

using VulkanDevice = vulkan::Capabilities;

// The targets that a command asks for, and the Vulkan devices that they must fit.
struct Wanted {
  std::vector<std::string> names;
  std::vector<VulkanDevice> devices;
};

// For each GPU, "sm_90" or the like: its own target, or the nearest that it runs.
std::vector<std::string> presentCudaTargets();
// `name` is "vulkan:N", a shipped description's name, or a file. Throws on a bad description.
VulkanDevice findVulkanDevice(const std::string& name);

// From --target and --for-device. With neither, all that the devices present could run.
Wanted resolveWanted(llvm::ArrayRef<std::string> targets, llvm::ArrayRef<std::string> forDevices);
// The same as JSON, with the NVRTC that would compile. With neither flag it is only the best for
// the devices present, which may be nothing.
std::string printWanted(llvm::ArrayRef<std::string> targets,
                        llvm::ArrayRef<std::string> forDevices);

// Keeps a Vulkan target's thread blocks within the limits of all the devices.
void fitTo(llvm::ArrayRef<VulkanDevice> devices, Target& target);

// Opens each device present, and says which path it takes and why.
std::string listDevices();
std::string listPaths(const VulkanDevice& described);

}  // namespace kvx::gen

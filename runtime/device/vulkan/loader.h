// Finds Vulkan's loader and its drivers: the system's, and those of the active conda environment.
#pragma once

#include <string>

#include "runtime/device/vulkan/api.h"

namespace kvx::runtime::vulkan {

// These fail with KVX_NOT_FOUND if there is no loader, or no driver.
// The loader that an engine gets by linking to Vulkan.
PFN_vkGetInstanceProcAddr openSystemLoader();
// For kvx's own instances: the conda environment's, or else the system's.
PFN_vkGetInstanceProcAddr openOwnLoader();
VkInstance createOwnInstance();

// How to get a driver that kvx can use, for the end of an error that says there is none.
std::string adviceOnDrivers();

}  // namespace kvx::runtime::vulkan

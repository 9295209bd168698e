// Asks the drivers that are installed what devices are present.
#pragma once

#include <string>
#include <vector>

namespace kvx::gen {

// "sm_90" or the like, for each GPU.
std::vector<std::string> presentCudaTargets();

bool hasVulkanDevice();

}  // namespace kvx::gen

// Asks the CUDA driver, if there is one, what GPUs are present.
#pragma once

#include <vector>

namespace kvx {

// 90 for compute capability 9.0, and so on, for each GPU.
std::vector<int> presentComputeCapabilities();

}  // namespace kvx

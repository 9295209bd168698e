// The CUDA target for a GPU that the table of targets, or NVRTC, does not know.
#pragma once

#include <string>

namespace kvx::gen {

// The latest target that NVRTC compiles for and that a GPU such as "sm_130" runs. A name that is
// not a CUDA GPU's, or that has no such target, comes back as it is.
std::string nearestTarget(const std::string& name);

// As nearestTarget, for a name that someone typed: one that no GPU could have comes back as it is.
std::string nearestTargetIfPlausible(const std::string& name);

}  // namespace kvx::gen

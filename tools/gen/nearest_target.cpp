#include "tools/gen/nearest_target.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

#include "codegen/targets/cuda/nvrtc.h"
#include "codegen/targets/target.h"

namespace kvx::gen {
namespace {

// A capability is 10 * major + minor.
constexpr int kLargestCapability = 999;
constexpr int kPlausibleLaterGenerations = 3;

std::optional<int> capabilityNamed(llvm::StringRef name) {
  unsigned capability = 0;
  if (!name.consume_front("sm_") || name.starts_with("0") || name.getAsInteger(10, capability) ||
      capability > kLargestCapability) {
    return std::nullopt;
  }
  return static_cast<int>(capability);
}

std::map<int, Target> targetsUpTo(int capability) {
  std::map<int, Target> targets;
  for (int each = 0; each <= capability; ++each) {
    if (auto target = llvm::expectedToOptional(findTarget("sm_" + std::to_string(each)))) {
      targets.emplace(each, std::move(*target));
    }
  }
  return targets;
}

// An unknown GPU is taken to have the least of its generation's, or else the least of all.
int sharedPerBlockOf(int capability, const std::map<int, Target>& known) {
  if (known.contains(capability)) return known.at(capability).sharedPerBlock;
  const auto likeness = [&](const auto& row) {
    return std::pair(row.first / 10 != capability / 10, row.second.sharedPerBlock);
  };
  return std::ranges::min_element(known, {}, likeness)->second.sharedPerBlock;
}

}  // namespace

std::string nearestTarget(const std::string& name) {
  const std::optional<int> named = capabilityNamed(name);
  if (!named) return name;
  const int capability = *named;
  const std::map<int, Target> earlier = targetsUpTo(capability);
  // Without NVRTC a stage can still be printed, and a compile reports what is missing.
  const auto nvrtc = llvm::expectedToOptional(describeNvrtc());
  for (const auto& [each, target] : std::views::reverse(earlier)) {
    // The driver compiles an earlier generation's PTX, but the kernels must fit the GPU.
    if ((!nvrtc || llvm::is_contained(nvrtc->capabilities, each)) &&
        target.sharedPerBlock <= sharedPerBlockOf(capability, earlier)) {
      return target.name;
    }
  }
  return name;
}

std::string nearestTargetIfPlausible(const std::string& name) {
  const int latestGeneration = targetsUpTo(kLargestCapability).rbegin()->first / 10;
  const int generation = capabilityNamed(name).value_or(0) / 10;
  return generation <= latestGeneration + kPlausibleLaterGenerations ? nearestTarget(name) : name;
}

}  // namespace kvx::gen

// A GPU that drives a display is reset if one submit takes seconds. So where the device bounds a
// launch, a long step's items are cut into slices, which are launched one after another. Items may
// run in any order, so the kernels need not know. Like the planner, it touches no device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/device/driver.h"
#include "runtime/plan/planner.h"

namespace kvx::runtime {

// Work is counted in multiplications, roughly.
class Slicer {
 public:
  Slicer(const ClassLayout& layout, std::span<const SequenceWork> work,
         const DeviceProperties& device);

  // Like the planner's functions, but these keep each item small compared with a launch's bound.
  [[nodiscard]] std::vector<PlannedItem> planStep(StepGeometry geometry,
                                                  std::uint32_t partialBytes) const;
  [[nodiscard]] std::vector<PlannedItem> planScores(std::uint32_t grid,
                                                    std::uint32_t tileRows) const;

  // How many of the items, in their order, each slice has. Empty if one launch will do.
  [[nodiscard]] std::vector<std::uint32_t> cut(std::span<const PlannedItem> items,
                                               const kvx_abi_kernel& kernel) const;

 private:
  [[nodiscard]] double workOf(const PlannedItem& planned, const kvx_abi_kernel& kernel) const;
  [[nodiscard]] double visibleTokens(double length) const;
  [[nodiscard]] double scoringWork(SequenceWork sequence) const;

  const ClassLayout& layout_;
  std::span<const SequenceWork> work_;
  bool isBounded_;
  double channels_;  // of a key and a value
  double launchWork_, itemWork_;
  std::uint32_t mostItems_;
};

}  // namespace kvx::runtime

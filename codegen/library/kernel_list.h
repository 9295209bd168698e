// Which kernels a library holds.
#pragma once

#include <llvm/ADT/ArrayRef.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "abi/kernel_roles.h"
#include "abi/spills.h"
#include "abi/tuning_db.h"
#include "codegen/kernels/kernels.h"

namespace kvx {

struct KernelRequest {
  Target target;
  Role role = Role::Step;
  std::optional<int> layerClass;     // absent for a copy and a scan
  std::optional<Schedule> schedule;  // for a step, an append and a score
  std::vector<Schedule> fallbacks;   // tried in turn while the kernel spills
  bool essential = true;             // else it is left out if they all spill
  bool tuned = false;                // a tuning database names the schedule
  std::optional<int> fewerBlocks;    // on a compute unit, if fewer than the kernel asks for
  bool isUsual = false;              // the append or score kernel that a class gets unasked

  [[nodiscard]] bool spillsTooMuch(int localBytes) const {
    return kvx::spillsTooMuch(schedule.value_or(Schedule()), localBytes);
  }
  // Unique in a library and fit for a file: "step.0.warps8-stages2-queries4-blocks2.sm_90".
  [[nodiscard]] std::string name() const;
};

// Each class gets those of `forced` that fit it, and one that fits no class is an error. A class
// with none gets its default, some for other batches and for longer steps, and those that `tuning`
// has for it or for its entry in `similarShapes`.
// Forced schedules have no fallbacks. An append and a score kernel are listed likewise, but with no
// tuned ones if anything is forced.
llvm::Expected<std::vector<KernelRequest>> listKernels(const CacheSpec& cache,
                                                       llvm::ArrayRef<Target> targets,
                                                       llvm::ArrayRef<Schedule> forced,
                                                       const TuningDatabase& tuning,
                                                       llvm::ArrayRef<std::string> similarShapes);

// What to compile in place of a kernel that spills, if anything.
std::optional<KernelRequest> fallbackOf(KernelRequest spilled, int threads, int blocksPerUnit);

// Requests with the same recipe get the same kernel.
std::string recipeOf(const CacheSpec& cache, const KernelRequest& request);

KernelModule buildKernel(mlir::MLIRContext& context, const CacheSpec& cache,
                         const KernelRequest& request);

}  // namespace kvx

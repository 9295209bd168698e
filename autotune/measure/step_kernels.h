// Finds a layer's kernels in a library's description.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "abi/tuning_db.h"
#include "autotune/measure/workload.h"
#include "runtime/api/internal.h"
#include "runtime/plan/schedule_choice.h"

namespace kvx::autotune {

// Those of "step", "append" or "score", the default first.
inline std::vector<const kvx_abi_kernel*> kernelsOf(const kvx_library* library,
                                                    std::string_view target, uint32_t layer,
                                                    std::string_view name = "step") {
  const kvx_abi_library& description = runtime::descriptionOf(library);
  std::vector<const kvx_abi_kernel*> kernels;
  for (const kvx_abi_kernel& kernel : std::span(description.kernels, description.kernel_count)) {
    if (*kernel.schedule != '\0' && kernelOfSchedule(kernel.schedule) == name &&
        kernel.target == target && kernel.layer_class == description.class_of_layer[layer]) {
      kernels.push_back(&kernel);
    }
  }
  return kernels;
}

// The step kernel that a cache takes for the workload when no tuning entry applies.
inline const kvx_abi_kernel& untunedStepOf(const kvx_library* library, std::string_view target,
                                           uint32_t layer, const Workload& workload,
                                           uint32_t computeUnits) {
  const auto kernels = kernelsOf(library, target, layer);
  const kvx_abi_layer_class& abi = runtime::classOf(library, layer);
  const std::vector<runtime::SequenceWork> work(workload.batch,
                                                {workload.context, workload.tokens});
  return *kernels[runtime::untunedKernel({.abi = abi, .kvHeads = abi.kv_heads}, kernels, work,
                                         computeUnits)];
}

// What a tuning entry calls the layer's kernels.
inline std::string_view shapeOf(const kvx_library* library, uint32_t layer) {
  return runtime::classOf(library, layer).shape;
}

}  // namespace kvx::autotune

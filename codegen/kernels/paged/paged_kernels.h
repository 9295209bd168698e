// Builds the kernels of a paged library, as kernels.h does for kvx's own cache. Their arguments are
// in paged_abi.h.
#pragma once

#include "codegen/kernels/kernels.h"

namespace kvx {

KernelModule buildPlanKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target);
KernelModule buildPagedWriteKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                   const Target& target, const Schedule& schedule);
KernelModule buildPagedAttendKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                    const Target& target, const Schedule& schedule);
KernelModule buildPagedReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                  const Target& target);

}  // namespace kvx

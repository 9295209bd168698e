// Builds each kernel as lane IR: a module that holds one gpu.module with one gpu.func, whose
// arguments are the scalars of its struct in kernel_abi.h, in order.
#pragma once

#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/OwningOpRef.h>

#include "abi/library_abi.h"
#include "abi/schedule.h"
#include "codegen/targets/target.h"
#include "dsl/resolve/spec.h"

namespace kvx {

using KernelModule = mlir::OwningOpRef<mlir::ModuleOp>;

// The schedule must pass checkSchedule.
KernelModule buildStepKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target, const Schedule& schedule);
KernelModule buildAppendKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                               const Target& target, const Schedule& schedule);
KernelModule buildReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target);
// Both need a layer with a policy. The score kernel also needs that policy to read attention.
KernelModule buildScoreKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                              const Target& target, const Schedule& schedule);
KernelModule buildEvictKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                              const Target& target);
KernelModule buildCopyKernel(mlir::MLIRContext& context);
KernelModule buildScanKernel(mlir::MLIRContext& context, const Target& target);

// The rows of one of the score kernel's tiles.
inline int scoreTileRows(const Schedule& schedule) { return schedule.warps * schedule.rows; }
int scoreSharedBytes(const LayerSpec& layer, const Target& target, const Schedule& schedule);

// What the runtime must know of a policy's ledger.
struct LedgerShape {
  std::vector<Signal> signals;  // that a caller can read, in the order of their arrays
  int words = 0, scratchWords = 0;
  bool readsAttention = false;
  int workingWords = 0;  // the last of `words`, which hold nothing between launches
};
LedgerShape describeLedger(const LayerSpec& layer);

}  // namespace kvx

// The stages from lane IR to MLIR's SPIR-V dialect.
#pragma once

#include <mlir/Dialect/SPIRV/IR/SPIRVOps.h>
#include <mlir/IR/OwningOpRef.h>

#include "codegen/ir/lane_kernel.h"
#include "codegen/targets/target.h"

namespace kvx::to_spirv {

// The module's array of words that is shared memory.
inline constexpr llvm::StringLiteral kShared = "shared";

// Rewrites operations on pairs for the device's own fp16, where that is exact enough.
void expandHalves(mlir::Operation* root);

// Rewrites a warp's operations as a subgroup's, and mma as a product of cooperative matrices.
void expandSubgroups(mlir::Operation* root, const Target& target);

// Rewrites the operations on slots of opaque matrices, with a variable for each slot.
void expandMatrices(mlir::spirv::FuncOp function, vulkan::TileShape shape);

// Rewrites the operations whose rounding Vulkan leaves to the driver as exact arithmetic.
void expandRounding(mlir::Operation* root, const Target& target);

// Rewrites scf as SPIR-V's loops and selections, with variables for the values that they carry.
void lowerControlFlow(mlir::Operation* root);

// All the stages, on a copy of the kernel. Null, with a diagnostic, if it cannot be lowered. In
// the result, GL.FMin and GL.FMax stand for NMin and NMax, which the dialect lacks.
mlir::OwningOpRef<mlir::spirv::ModuleOp> lowerKernel(LaneKernel kernel, const Target& target);

}  // namespace kvx::to_spirv

// The lane dialect: see lane_ops.td.
#pragma once

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/Dialect.h>
#include <mlir/IR/OpDefinition.h>
#include <mlir/IR/OpImplementation.h>
#include <mlir/Interfaces/InferTypeOpInterface.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

#include "codegen/ir/lane_dialect.h.inc"
#include "codegen/ir/lane_enums.h.inc"
#define GET_OP_CLASSES
#include "codegen/ir/lane_ops.h.inc"

namespace kvx::lane {

// Integer attributes of a kernel's gpu.func.
inline constexpr llvm::StringLiteral kThreads = "lane.threads";
inline constexpr llvm::StringLiteral kSharedBytes = "lane.shared_bytes";
inline constexpr llvm::StringLiteral kBlocksPerUnit = "lane.blocks_per_unit";
// On an scf.for: how many iterations to unroll. A loop without it stays rolled.
inline constexpr llvm::StringLiteral kUnroll = "lane.unroll";

}  // namespace kvx::lane

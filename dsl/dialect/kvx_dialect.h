// The kvx dialect: see kvx_ops.td.
#pragma once

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/Dialect.h>
#include <mlir/IR/OpDefinition.h>
#include <mlir/IR/OpImplementation.h>
#include <mlir/IR/SymbolTable.h>
#include <mlir/Interfaces/InferTypeOpInterface.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

#include "dsl/dialect/kvx_dialect.h.inc"
#include "dsl/dialect/kvx_enums.h.inc"
#define GET_OP_CLASSES
#include "dsl/dialect/kvx_ops.h.inc"

namespace kvx {

inline constexpr int kSpecVersion = 1;
// As a layout's `mean`.
inline constexpr int kMeanForHead = -1;
// As a group's channels: the head dim, written D.
inline constexpr int kWholeHead = 0;
// As --policy: no eviction.
inline constexpr llvm::StringLiteral kNoPolicy = "none";

// Null if the region holds no such op.
template <class Op>
Op firstOp(mlir::Region& region) {
  auto ops = region.getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

inline std::optional<float> asFloat(const std::optional<llvm::APFloat>& number) {
  return number ? std::optional(number->convertToFloat()) : std::nullopt;
}

}  // namespace kvx

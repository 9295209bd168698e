// Applies defaults, layer ranges and overrides to a verified spec, and checks what results.
// Errors are MLIR diagnostics; one that a flag or a model's file caused is located at its name.
#pragma once

#include <vector>

#include "dsl/resolve/design.h"
#include "dsl/resolve/load.h"

namespace kvx {

// Adds the shipped formats and the policy that it uses to `spec`, which the design then points
// into.
mlir::FailureOr<Design> resolve(mlir::ModuleOp spec, const Overrides& overrides);

// Its three parts.
mlir::FailureOr<Model> resolveModel(CacheOp cache, const Overrides& overrides);
mlir::FailureOr<std::vector<KeysAndValues>> resolveLayouts(CacheOp cache, const Model& model,
                                                           const Overrides& overrides);
mlir::FailureOr<EvictionDesign> resolveEviction(CacheOp cache, const EvictionOverrides& overrides);

// Those of the range's layers that have a KV cache. There must be one.
mlir::FailureOr<std::vector<int>> cachedLayersOf(LayersOp range, const Model& model);
mlir::Location namedOrigin(mlir::MLIRContext* context, llvm::StringRef flagOrFile);

}  // namespace kvx

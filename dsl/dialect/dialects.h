// The kvx dialect, and those of MLIR that kvx uses: arith, math, scf, vector and gpu.
#pragma once

namespace mlir {
class DialectRegistry;
class MLIRContext;
}  // namespace mlir

namespace kvx {

void registerDialects(mlir::DialectRegistry& registry);
void loadDialects(mlir::MLIRContext& context);

}  // namespace kvx

// The dialects that specs and lane IR are written in: kvx, lane, arith, math, scf, vector and gpu.
#pragma once

namespace mlir {
class DialectRegistry;
class MLIRContext;
}  // namespace mlir

namespace kvx {

void registerDialects(mlir::DialectRegistry& registry);
void loadDialects(mlir::MLIRContext& context);

}  // namespace kvx

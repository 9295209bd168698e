// The rules that several ops are held to. An op is verified by itself; what needs the model, the
// flags or a shipped format is checked when the spec is resolved.
#pragma once

#include <mlir/IR/Diagnostics.h>
#include <mlir/IR/Operation.h>

namespace kvx {

// Starts an error, without the dump of the op that Operation::emitError attaches.
inline mlir::InFlightDiagnostic refuse(mlir::Operation* op) {
  return mlir::emitError(op->getLoc());
}

inline llvm::StringRef nameOf(mlir::Operation* op) { return op->getName().getStringRef(); }

// Names reach file names and generated source.
mlir::LogicalResult verifyName(mlir::Operation* op, llvm::StringRef name);

// Each of `allowed` may occur once, and kvx.layers any number of times.
mlir::LogicalResult verifyMembers(mlir::Operation* section,
                                  llvm::ArrayRef<llvm::StringRef> allowed);

// The names are for messages.
mlir::LogicalResult verifyProgram(mlir::Operation* program,
                                  llvm::ArrayRef<llvm::StringRef> arguments,
                                  llvm::ArrayRef<llvm::StringRef> results);

}  // namespace kvx

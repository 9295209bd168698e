// How lane IR's types, constants and region-free operations are written in CUDA C++.
#pragma once

#include <mlir/IR/Operation.h>

#include <optional>
#include <string>

namespace kvx::cuda {

// Integers are unsigned, so that they wrap. Empty for a type that the prelude lacks.
std::string spellType(mlir::Type type);

std::string spellConstant(mlir::TypedAttr value);

// An expression in which $0 to $9 are the operands, and #0 to #9 the same read as signed.
std::optional<std::string> spellOperation(mlir::Operation* op);

}  // namespace kvx::cuda

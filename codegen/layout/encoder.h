// From values to codes. A format's own regions are inlined here.
#pragma once

#include <llvm/ADT/SetVector.h>

#include "codegen/layout/codec.h"

namespace kvx::ir {

struct Range {
  F32 min, max;
  F32 peak;  // the first value of largest magnitude
};

struct Group {
  F32 scale, offset;  // before they are rounded for storage
  Words entry;        // all that encoding needs of the group
  // Its numbers are far from overflow, so that a shorter encoding gives the same codes.
  Bool ordinary;
};

// Expands kvx.round and kvx.narrow for inlineRegion.
mlir::Value expandRounding(mlir::Operation& op, mlir::ValueRange operands, FloatType dtype,
                           Bool fitsF16);

// What `encode` computes from a group's parameters alone is computed once, into the group's entry.
class Encoder {
 public:
  explicit Encoder(const TensorSpec& tensor);

  // A multiple of four.
  [[nodiscard]] int entryWords() const;
  [[nodiscard]] Group groupOf(FloatType dtype, const Range& range) const;
  // The entry is empty for a format without parameters. `ordinary` needs a true fused multiply-add.
  [[nodiscard]] I32 encode(FloatType dtype, F32 value, const Words& entry, bool ordinary) const;

 private:
  [[nodiscard]] std::vector<F32> arguments(F32 value, F32 scale, F32 offset) const;

  const TensorSpec& tensor_;
  // An entry holds whether the group fits fp16, these values, and these ones' reciprocals.
  llvm::SmallSetVector<mlir::Value, 4> kept_, divisors_;
};

}  // namespace kvx::ir

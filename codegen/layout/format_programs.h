// Inlines the programs that a format runs once for each group: kvx.parameters and kvx.refit.
//
// Their sums make them run in passes. A pass goes over the group's values and finds some sums, on
// which the terms of later passes may depend.
#pragma once

#include <functional>

#include "codegen/layout/codec.h"

namespace kvx::ir {

struct Range {
  F32 min, max;
  F32 peak;  // the first value of largest magnitude
};

// What is known of a group so far.
struct GroupFacts {
  Range range;
  std::vector<F32> sums;  // in the order in which the programs have them

  // From 65520 on, fp16 rounds to infinity.
  [[nodiscard]] Bool fitsF16() const { return range.max - range.min < 65520.0F; }
};

// A group's scale and any offset: those that kvx.encode takes, and those that are stored.
struct Grid {
  std::vector<F32> encoding, stored;
};

// Expands kvx.round and kvx.narrow for inlineRegion.
mlir::Value expandRounding(mlir::Operation& op, mlir::ValueRange operands, FloatType dtype,
                           Bool fitsF16);

class FormatPrograms {
 public:
  static constexpr int kMostSumsInPass = 4;

  FormatPrograms(const TensorSpec& tensor, FloatType dtype);

  // How many sums each pass finds.
  [[nodiscard]] const std::vector<int>& passes() const { return passes_; }
  // For the pass that follows those in `facts`: what a value adds to each of its `count` sums.
  using Terms = std::function<std::vector<F32>(F32 value)>;
  [[nodiscard]] Terms termsOf(const GroupFacts& facts, int count) const;

  [[nodiscard]] Grid gridOf(const GroupFacts& facts) const;
  // What a value would decode to, but for the rounding of the stored parameters.
  [[nodiscard]] F32 quantized(F32 value, const Grid& grid, Bool fitsF16) const;

  // The arguments of kvx.encode, and the code for what it yields.
  [[nodiscard]] std::vector<F32> encodeArguments(F32 value, llvm::ArrayRef<F32> parameters) const;
  [[nodiscard]] I32 codeOf(F32 encoded) const;
  // Expands all of the dialect's operations but kvx.sum, for inlineRegion.
  [[nodiscard]] mlir::Value expand(mlir::Operation& op, mlir::ValueRange operands,
                                   Bool fitsF16) const;

 private:
  [[nodiscard]] std::vector<F32> parameters(const GroupFacts& facts) const;
  [[nodiscard]] F32 levelFor(F32 value, llvm::ArrayRef<F32> parameters, Bool fitsF16) const;
  void findPasses(mlir::Region& program);
  // Sums that `facts` lacks count as 0. `scope` gets the program's values.
  std::vector<F32> run(mlir::Region& program, const GroupFacts& facts,
                       mlir::IRMapping* scope = nullptr) const;
  [[nodiscard]] F32 top() const { return static_cast<float>((1 << tensor_.bits) - 1); }

  const TensorSpec& tensor_;
  FloatType dtype_;
  std::vector<mlir::Operation*> sums_;
  std::vector<int> passes_;
};

}  // namespace kvx::ir

// Writes what replaces an operation, just before it.
#pragma once

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/IR/ImplicitLocOpBuilder.h>

namespace kvx::to_spirv {

class Expander {
 public:
  using Value = mlir::Value;
  explicit Expander(mlir::Operation* op) : builder_(op->getLoc(), op) {}

 protected:
  template <typename Op, typename... Arguments>
  Value make(Arguments... arguments) {
    return builder_.create<Op>(arguments...);
  }
  template <typename Op>
  Value with(Value x, uint32_t constant) {
    return make<Op>(x, word(constant));
  }
  Value word(uint32_t value) {
    return make<mlir::arith::ConstantOp>(builder_.getI32IntegerAttr(static_cast<int32_t>(value)));
  }
  Value real(float value) { return make<mlir::arith::ConstantOp>(builder_.getF32FloatAttr(value)); }
  Value bitsOf(Value x) { return make<mlir::arith::BitcastOp>(builder_.getI32Type(), x); }
  Value floatOf(Value x) { return make<mlir::arith::BitcastOp>(builder_.getF32Type(), x); }

  mlir::ImplicitLocOpBuilder builder_;
};

// Replaces each operation for which `expand` gives a value.
inline void expandEach(mlir::Operation* root,
                       llvm::function_ref<mlir::Value(mlir::Operation*)> expand) {
  root->walk([&](mlir::Operation* op) {
    const mlir::Value result = expand(op);
    if (!result) return;
    op->getResult(0).replaceAllUsesWith(result);
    op->erase();
  });
}

}  // namespace kvx::to_spirv

// A kernel under construction, its variables and its control flow.
//
//   Var<F32> sum = 0.0F;
//   loop(0, count, 1, [&](I32 i) { when(i != skip, [&] { sum = sum + loadFloat(row + 4 * i); });
//   });
//
// Bodies run once, while the kernel is built. Variables that a body assigns become the results of
// its scf operation.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/ImplicitLocOpBuilder.h>
#include <mlir/IR/OwningOpRef.h>

#include <cstddef>
#include <vector>

#include "codegen/ir/values.h"

namespace kvx::ir {

struct Launch {
  int threads = 0;
  int sharedBytes = 0;
  int blocksPerUnit = 1;
};

// While a Kernel lives, the values and statements that this host thread makes go into it.
class Kernel {
 public:
  explicit Kernel(mlir::MLIRContext& context);
  ~Kernel();
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  static Kernel& current();

  // Declares the next argument, which must lie at `offset` in the arguments' struct.
  template <class T>
  T argument(std::size_t offset) {
    const mlir::Type type = std::is_same_v<T, F32>   ? mlir::Type(builder_.getF32Type())
                            : std::is_same_v<T, I64> ? builder_.getI64Type()
                                                     : builder_.getI32Type();
    return T(addArgument(type, offset));
  }

  mlir::OwningOpRef<mlir::ModuleOp> finish(llvm::StringRef name, const Launch& launch);

  mlir::ImplicitLocOpBuilder& builder() { return builder_; }
  std::vector<mlir::Value*>& variables() { return variables_; }

 private:
  mlir::Value addArgument(mlir::Type type, std::size_t offset);

  mlir::ImplicitLocOpBuilder builder_;
  mlir::Region body_;
  std::size_t argumentBytes_ = 0;
  std::vector<mlir::Value*> variables_;
};

template <class T>
class Var : public T {
 public:
  template <std::convertible_to<T> U>
  Var(const U& initial) : T(T(initial)) {
    Kernel::current().variables().push_back(&this->value);
  }
  Var(const Var& other) : Var(static_cast<const T&>(other)) {}
  ~Var() { std::erase(Kernel::current().variables(), &this->value); }

  Var& operator=(const Var&) = default;
  template <std::convertible_to<T> U>
  Var& operator=(const U& next) {
    this->value = T(next).value;
    return *this;
  }
};

using Body = llvm::function_ref<void()>;
void when(Bool condition, Body then, Body otherwise = nullptr);
void loop(I32 begin, I32 end, I32 step, llvm::function_ref<void(I32)> body, int unroll = 1);
void loopWhile(llvm::function_ref<Bool()> condition, Body body);

// Copies a region's single MLIR block here, and gives what it yields. `expand` may replace an
// operation by giving its result for the operands; it gives null to have the operation copied.
// `scope` maps the values from outside the region, and gets those inside it.
using Expander = llvm::function_ref<mlir::Value(mlir::Operation&, mlir::ValueRange)>;
std::vector<F32> inlineRegion(mlir::Region& region, const std::vector<F32>& arguments,
                              Expander expand, mlir::IRMapping* scope = nullptr);

}  // namespace kvx::ir

// For the builder's own files: emits one operation into the kernel being built.
#pragma once

#include <mlir/IR/ImplicitLocOpBuilder.h>

#include <utility>

#include "codegen/ir/lane.h"
#include "dsl/resolve/spec.h"

namespace kvx::ir {

mlir::ImplicitLocOpBuilder& builder();

template <class Op, class... Arguments>
Op emit(Arguments&&... arguments) {
  return builder().create<Op>(std::forward<Arguments>(arguments)...);
}

template <class Op, class... Arguments>
mlir::Value fold(Arguments&&... arguments) {
  return builder().createOrFold<Op>(std::forward<Arguments>(arguments)...);
}

inline lane::Half halfOf(FloatType type) {
  return type == FloatType::BF16 ? lane::Half::BF16 : lane::Half::F16;
}

}  // namespace kvx::ir

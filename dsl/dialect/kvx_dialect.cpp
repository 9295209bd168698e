#include "dsl/dialect/kvx_dialect.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>

#include "dsl/dialect/limits.h"

#include "dsl/dialect/kvx_dialect.cpp.inc"
#include "dsl/dialect/kvx_enums.cpp.inc"
#define GET_OP_CLASSES
#include "dsl/dialect/kvx_ops.cpp.inc"

namespace kvx {

void KvxDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dsl/dialect/kvx_ops.cpp.inc"
      >();
}

ParametersOp FormatOp::getParameters() { return firstOp<ParametersOp>(getBody()); }

EncodeOp FormatOp::getEncode() { return firstOp<EncodeOp>(getBody()); }

std::pair<int, int> FormatOp::getWidths() {
  int needed = kBits.least;
  if (getLevels() == LevelKind::E4M3 || getLevels() == LevelKind::E5M2) needed = 8;
  if (auto table = getTable()) needed = static_cast<int>(llvm::Log2_64_Ceil(table->size()));
  return {std::max(needed, getLeastBits().value_or(needed)), getMostBits().value_or(kBits.most)};
}

}  // namespace kvx

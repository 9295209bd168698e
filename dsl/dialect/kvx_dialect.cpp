#include "dsl/dialect/kvx_dialect.h"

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

}  // namespace kvx

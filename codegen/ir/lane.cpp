#include "codegen/ir/lane.h"

#include "codegen/ir/lane_dialect.cpp.inc"
#include "codegen/ir/lane_enums.cpp.inc"
#define GET_OP_CLASSES
#include "codegen/ir/lane_ops.cpp.inc"

void kvx::lane::LaneDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "codegen/ir/lane_ops.cpp.inc"
      >();
}

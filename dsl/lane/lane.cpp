#include "dsl/lane/lane.h"

#include "dsl/lane/lane_dialect.cpp.inc"
#include "dsl/lane/lane_enums.cpp.inc"
#define GET_OP_CLASSES
#include "dsl/lane/lane_ops.cpp.inc"

void kvx::lane::LaneDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dsl/lane/lane_ops.cpp.inc"
      >();
}

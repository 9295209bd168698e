add_library(kvx_kernels STATIC
  ../builder/kernel.cpp
  ../builder/machine.cpp
  ../builder/values.cpp
  ../schedule.cpp
  ../target.cpp
  codec.cpp
  commit.cpp
  edges.cpp
  encoder.cpp
  flush.cpp
  memory.cpp
  merge.cpp
  page_layout.cpp
  page_pipeline.cpp
  portable_attention.cpp
  queries.cpp
  read.cpp
  rotation.cpp
  shared_plan.cpp
  step.cpp
  stream.cpp
  tensor_cores/scores.cpp
  tensor_cores/tensor_core_attention.cpp
  tensor_cores/tiles.cpp
  tensor_cores/weighted_sum.cpp)
kvx_use_mlir(kvx_kernels)
target_link_libraries(kvx_kernels PUBLIC kvx_dsl MLIRPass MLIRTransforms)

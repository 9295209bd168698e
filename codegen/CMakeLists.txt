find_package(nlohmann_json REQUIRED)
find_package(SPIRV-Tools-opt REQUIRED)
find_package(Threads REQUIRED)
# NVRTC and the driver are opened at run time, so the build needs their headers but no nvcc.
set(toolkit targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
find_path(KVX_CUDA_INCLUDE_DIR nvrtc.h REQUIRED
  PATH_SUFFIXES ${toolkit}/include PATHS /usr/local/cuda/include)
find_library(KVX_NVRTC_LIBRARY nvrtc REQUIRED PATH_SUFFIXES ${toolkit}/lib PATHS /usr/local/cuda/lib64)

# The lane dialect, and the builder that writes it.
add_library(kvx_ir STATIC
  ir/kernel.cpp
  ir/lane.cpp
  ir/lane_kernel.cpp
  ir/machine.cpp
  ir/values.cpp)
kvx_use_mlir(kvx_ir)
kvx_tablegen(kvx_ir ir/lane lane)
target_link_libraries(kvx_ir PUBLIC kvx_dsl MLIRPass MLIRTransforms)

# From a layer's spec to lane IR.
add_library(kvx_kernels STATIC
  kernels/attention/block_attention.cpp
  kernels/attention/cooperative/cooperative_attention.cpp
  kernels/attention/cooperative/matrix_grid.cpp
  kernels/attention/cooperative/matrix_output.cpp
  kernels/attention/cooperative/matrix_queries.cpp
  kernels/attention/cooperative/operands.cpp
  kernels/attention/cooperative/query_threads.cpp
  kernels/attention/cooperative/workspace.cpp
  kernels/attention/decoded/channel_attention.cpp
  kernels/attention/decoded/channel_slices.cpp
  kernels/attention/decoded/decoded_tiles.cpp
  kernels/attention/decoded/decoding.cpp
  kernels/attention/decoded/operand_buffer.cpp
  kernels/attention/decoded/page_parameters.cpp
  kernels/attention/decoded/producer.cpp
  kernels/attention/decoded/query_fragments.cpp
  kernels/attention/decoded/register_attention.cpp
  kernels/attention/decoded/row_softmax.cpp
  kernels/attention/decoded/scaled_logits.cpp
  kernels/attention/decoded/scaled_weights.cpp
  kernels/attention/decoded/shared_attention.cpp
  kernels/attention/decoded/shared_sweeps.cpp
  kernels/attention/decoded/slice_queries.cpp
  kernels/attention/decoded/sweep_queue.cpp
  kernels/attention/edges.cpp
  kernels/attention/level_table.cpp
  kernels/attention/meeting.cpp
  kernels/attention/merge.cpp
  kernels/attention/portable/key_dots.cpp
  kernels/attention/portable/numbers.cpp
  kernels/attention/portable/portable_attention.cpp
  kernels/attention/queries.cpp
  kernels/attention/tensor_cores/gain.cpp
  kernels/attention/tensor_cores/scores.cpp
  kernels/attention/tensor_cores/tensor_core_attention.cpp
  kernels/attention/tensor_cores/tiles.cpp
  kernels/attention/tensor_cores/weighted_sum.cpp
  kernels/attention/warp_attention.cpp
  kernels/crowd.cpp
  kernels/eviction/amend.cpp
  kernels/eviction/cut.cpp
  kernels/eviction/evict.cpp
  kernels/eviction/ledger.cpp
  kernels/eviction/observation.cpp
  kernels/eviction/record.cpp
  kernels/eviction/repack.cpp
  kernels/eviction/row_products.cpp
  kernels/eviction/row_sources.cpp
  kernels/eviction/score.cpp
  kernels/eviction/select.cpp
  kernels/eviction/tidy.cpp
  kernels/eviction/token_set.cpp
  kernels/item_loop.cpp
  kernels/memory.cpp
  kernels/paged/paged_read.cpp
  kernels/paged/paged_step.cpp
  kernels/paged/plan.cpp
  kernels/read.cpp
  kernels/rotation.cpp
  kernels/row_decoder.cpp
  kernels/shared_layout.cpp
  kernels/source/engine_pool.cpp
  kernels/source/exact_rows.cpp
  kernels/source/own_cache.cpp
  kernels/source/page_pipeline.cpp
  kernels/step.cpp
  kernels/store/commit.cpp
  kernels/store/flush.cpp
  kernels/store/means.cpp
  kernels/store/page_writer.cpp
  kernels/store/regrouping.cpp
  kernels/store/staged_tile.cpp
  kernels/store/survey.cpp
  layout/codec.cpp
  layout/encoder.cpp
  layout/format_programs.cpp
  layout/page_layout.cpp
  targets/target.cpp)
kvx_use_mlir(kvx_kernels)
target_link_libraries(kvx_kernels PUBLIC kvx_abi kvx_ir)

# From lane IR to each target's code.
add_library(kvx_backends STATIC
  targets/cuda/nvrtc.cpp
  targets/cuda/printer.cpp
  targets/cuda/spelling.cpp
  targets/cuda/warpgroup.cpp
  targets/spirv/control_flow.cpp
  targets/spirv/halves.cpp
  targets/spirv/lowering.cpp
  targets/spirv/matrices.cpp
  targets/spirv/rounding.cpp
  targets/spirv/spirv.cpp
  targets/spirv/subgroups.cpp)
kvx_use_mlir(kvx_backends)
kvx_embed(kvx_backends shippedPrelude targets/cuda/kvx_prelude.cuh)
target_include_directories(kvx_backends SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR})
target_link_libraries(kvx_backends PUBLIC kvx_ir PRIVATE
  MLIRArithToSPIRV MLIRArithTransforms MLIRGPUToSPIRV MLIRMathToSPIRV MLIRSPIRVSerialization
  MLIRUBToSPIRV MLIRVectorToSPIRV SPIRV-Tools-opt ${CMAKE_DL_LIBS})

# From a spec to a library's folder.
add_library(kvx_library STATIC
  library/c_source.cpp
  library/compile.cpp
  library/folder.cpp
  library/hashes.cpp
  library/kernel_list.cpp
  library/package.cpp
  library/policy.cpp
  library/schedule_space.cpp
  library/similar_shape.cpp
  library/step_cost.cpp
  library/step_schedules.cpp)
kvx_use_mlir(kvx_library)
kvx_embed(kvx_library shippedAbiHeader ${PROJECT_SOURCE_DIR}/abi/library_abi.h)
kvx_embed(kvx_library shippedTuning ${PROJECT_SOURCE_DIR}/kernels_generated/tuning/*.json)
target_link_libraries(kvx_library PUBLIC kvx_backends kvx_kernels
  PRIVATE kvx_process nlohmann_json::nlohmann_json Threads::Threads)

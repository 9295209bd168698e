find_package(nlohmann_json REQUIRED)

add_executable(kvx-run run/kvx_run.cpp run/replay.cpp run/trace.cpp)
target_link_libraries(kvx-run PRIVATE kvx_cli kvx_float64_attention kvx_handles kvx)

add_executable(kvx-check check/checks.cpp check/kvx_check.cpp run/replay.cpp)
target_link_libraries(kvx-check PRIVATE kvx_tuner)

add_executable(kvx-bench bench/kvx_bench.cpp)
target_link_libraries(kvx-bench PRIVATE kvx_measure)

add_executable(kvx-tune tune/database_commands.cpp tune/kvx_tune.cpp tune/search_summary.cpp)
target_link_libraries(kvx-tune PRIVATE kvx_tuner)

if(NOT KVX_BUILD_COMPILER)
  return()
endif()

add_executable(kvx-opt opt/kvx_opt.cpp)
kvx_use_mlir(kvx-opt)
target_link_libraries(kvx-opt PRIVATE kvx_ir MLIROptLib)

add_executable(kvx-gen
  gen/devices.cpp
  gen/emit.cpp
  gen/footprint.cpp
  gen/kvx_gen.cpp
  gen/nearest_target.cpp
  gen/options.cpp
  gen/tuning.cpp
  gen/upgrade.cpp)
kvx_use_mlir(kvx-gen)
target_include_directories(kvx-gen SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
kvx_embed(kvx-gen shippedDevices ${PROJECT_SOURCE_DIR}/abi/vulkan/devices/*.json)
# The runtime says what the devices present can do.
target_link_libraries(kvx-gen PRIVATE
  kvx_library kvx_runtime_internal kvx_cli nlohmann_json::nlohmann_json)
cmake_path(GET KVX_NVRTC_LIBRARY PARENT_PATH nvrtc_folder)
set_property(TARGET kvx-gen APPEND PROPERTY BUILD_RPATH ${nvrtc_folder})

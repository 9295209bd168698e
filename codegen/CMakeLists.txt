find_package(nlohmann_json REQUIRED)
find_package(SPIRV-Tools-opt REQUIRED)
find_package(Threads REQUIRED)
# NVRTC and the driver are opened at run time, so the build needs their headers but no nvcc.
set(toolkit targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
find_path(KVX_CUDA_INCLUDE_DIR nvrtc.h REQUIRED
  PATH_SUFFIXES ${toolkit}/include PATHS /usr/local/cuda/include)
find_library(KVX_NVRTC_LIBRARY nvrtc REQUIRED PATH_SUFFIXES ${toolkit}/lib PATHS /usr/local/cuda/lib64)
cmake_path(GET KVX_NVRTC_LIBRARY PARENT_PATH nvrtc_folder)

add_subdirectory(kernels)

# From lane IR to each target's code.
add_library(kvx_backends STATIC
  cuda/nvrtc.cpp
  cuda/printer.cpp
  cuda/spelling.cpp
  lane_kernel.cpp
  spirv/control_flow.cpp
  spirv/halves.cpp
  spirv/lowering.cpp
  spirv/rounding.cpp
  spirv/spirv.cpp
  spirv/subgroups.cpp)
kvx_use_mlir(kvx_backends)
kvx_embed(kvx_backends shippedPrelude cuda/kvx_prelude.cuh)
target_include_directories(kvx_backends SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR})
target_link_libraries(kvx_backends PUBLIC kvx_dsl PRIVATE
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
  library/policy.cpp)
kvx_use_mlir(kvx_library)
kvx_embed(kvx_library shippedAbiHeader ${PROJECT_SOURCE_DIR}/runtime/include/kvx/library_abi.h)
kvx_embed(kvx_library shippedTuning ${PROJECT_SOURCE_DIR}/kernels_generated/tuning/*.json)
target_link_libraries(kvx_library PUBLIC kvx_backends kvx_kernels kvx_tuning_db
  PRIVATE kvx_process nlohmann_json::nlohmann_json Threads::Threads)

add_executable(kvx-gen
  tool/devices.cpp
  tool/emit.cpp
  tool/kvx_gen.cpp
  tool/nearest_target.cpp
  tool/options.cpp
  tool/plan.cpp
  tool/tuning.cpp
  ${PROJECT_SOURCE_DIR}/runtime/tools/terminal.cpp)
kvx_use_mlir(kvx-gen)
target_include_directories(kvx-gen SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
kvx_embed(kvx-gen shippedDevices ${PROJECT_SOURCE_DIR}/runtime/vulkan/devices/*.json)
# The runtime says what the devices present can do.
target_link_libraries(kvx-gen PRIVATE
  kvx_library kvx_runtime_internal kvx_cli nlohmann_json::nlohmann_json)
set_property(TARGET kvx-gen APPEND PROPERTY BUILD_RPATH ${nvrtc_folder})

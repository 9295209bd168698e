find_package(nlohmann_json REQUIRED)
find_package(dlpack REQUIRED)
find_package(Threads REQUIRED)
# Only headers: the drivers are opened with dlopen.
find_path(KVX_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h REQUIRED)
find_path(KVX_CUDA_INCLUDE_DIR cuda.h REQUIRED
  PATH_SUFFIXES targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include PATHS /usr/local/cuda/include)

add_library(kvx_tuning_db STATIC tuning_db.cpp)
target_link_libraries(kvx_tuning_db PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(vulkan)

# The whole runtime, for the tools and tests that look behind the C API.
add_library(kvx_runtime_internal STATIC
  api.cpp
  cache.cpp
  cache_launch.cpp
  cache_plan.cpp
  cache_policy.cpp
  class_layout.cpp
  cuda/api.cpp
  cuda/driver.cpp
  device.cpp
  edits.cpp
  error.cpp
  heap_source.cpp
  layer_class.cpp
  ledgers.cpp
  ledgers_fork.cpp
  library.cpp
  page_table.cpp
  planner.cpp
  pool.cpp
  retention.cpp
  returned_pages.cpp
  schedule_choice.cpp
  shared_object.cpp
  slices.cpp
  streams.cpp
  tensors.cpp
  vulkan/api.cpp
  vulkan/capabilities.cpp
  vulkan/description.cpp
  vulkan/driver.cpp
  vulkan/embedding.cpp
  vulkan/features.cpp
  vulkan/loader.cpp
  vulkan/memory.cpp
  vulkan/physical_device.cpp
  vulkan/pipeline_files.cpp
  vulkan/pipelines.cpp
  vulkan/queue.cpp
  vulkan/recording.cpp
  vulkan/self_check.cpp
  work_list.cpp)
add_dependencies(kvx_runtime_internal kvx_vulkan_checks)
target_include_directories(kvx_runtime_internal SYSTEM
  PRIVATE ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
target_link_libraries(kvx_runtime_internal
  PUBLIC dlpack::dlpack kvx_tuning_db
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(kvx_tuning_db kvx_runtime_internal PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# The version script also hides the standard library's templates, which visibility does not.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(kvx SHARED $<TARGET_OBJECTS:kvx_runtime_internal>)
target_include_directories(kvx INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(kvx
  PUBLIC dlpack::dlpack
  PRIVATE kvx_tuning_db Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(kvx PRIVATE -Wl,--version-script=${exports} -Wl,--no-undefined
  -static-libstdc++ -static-libgcc)
set_target_properties(kvx PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})

add_subdirectory(python)
add_subdirectory(tools)

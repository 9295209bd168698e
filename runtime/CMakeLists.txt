find_package(nlohmann_json REQUIRED)
find_package(dlpack REQUIRED)
find_package(Threads REQUIRED)
# Only headers: the drivers are opened with dlopen.
find_path(KVX_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h REQUIRED)
find_path(KVX_CUDA_INCLUDE_DIR cuda.h REQUIRED
  PATH_SUFFIXES targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include PATHS /usr/local/cuda/include)

add_subdirectory(device/vulkan)

# The whole runtime, for the tools and tests that look behind the C API.
add_library(kvx_runtime_internal STATIC
  api/api.cpp
  api/cache_api.cpp
  api/paged_api.cpp
  api/vulkan_embedding.cpp
  cache/between_steps.cpp
  cache/cache.cpp
  cache/class_ledger.cpp
  cache/device_pages.cpp
  cache/export_check.cpp
  cache/export_format.cpp
  cache/exported_sequence.cpp
  cache/forecast.cpp
  cache/held_pages.cpp
  cache/host_pages.cpp
  cache/launch.cpp
  cache/layer_class.cpp
  cache/layers.cpp
  cache/page_table.cpp
  cache/plan_state.cpp
  cache/read_tensors.cpp
  cache/retention.cpp
  cache/returned_pages.cpp
  cache/rewind.cpp
  cache/rewind_ledgers.cpp
  device/cuda/api.cpp
  device/cuda/driver.cpp
  device/device.cpp
  device/step_tensors.cpp
  device/tensors.cpp
  device/vulkan/api.cpp
  device/vulkan/driver.cpp
  device/vulkan/features.cpp
  device/vulkan/loader.cpp
  device/vulkan/memory.cpp
  device/vulkan/physical_device.cpp
  device/vulkan/pipeline_files.cpp
  device/vulkan/pipelines.cpp
  device/vulkan/queue.cpp
  device/vulkan/recording.cpp
  device/vulkan/self_check.cpp
  error.cpp
  library/description.cpp
  library/library.cpp
  library/shared_object.cpp
  memory/edits.cpp
  memory/heap_source.cpp
  memory/pool.cpp
  memory/transfers.cpp
  paged/paged_layer.cpp
  paged/pool_tensors.cpp
  plan/planner.cpp
  plan/schedule_choice.cpp
  plan/slices.cpp
  plan/work_list.cpp)
add_dependencies(kvx_runtime_internal kvx_vulkan_checks)
target_include_directories(kvx_runtime_internal SYSTEM
  PRIVATE ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
target_link_libraries(kvx_runtime_internal
  PUBLIC dlpack::dlpack kvx_abi
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(kvx_runtime_internal PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# The version script also hides the standard library's templates, which visibility does not.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
add_library(kvx SHARED $<TARGET_OBJECTS:kvx_runtime_internal>)
target_include_directories(kvx INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(kvx
  PUBLIC dlpack::dlpack
  PRIVATE kvx_abi Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(kvx PRIVATE -Wl,--version-script=${exports} -Wl,--no-undefined
  -static-libstdc++ -static-libgcc)
set_target_properties(kvx PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})

# C++ owners of the API's handles. Their users say which of the runtime's two builds they call.
add_library(kvx_handles STATIC api/handles.cpp)
target_link_libraries(kvx_handles PUBLIC kvx_files)
# The commands are copied to GPU machines, whose C++ library may be older.
target_link_options(kvx_handles INTERFACE -static-libstdc++ -static-libgcc)

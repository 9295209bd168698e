add_executable(kvx-example-decode decode.c)
target_link_libraries(kvx-example-decode PRIVATE kvx)

add_executable(kvx-example-batching batching.cpp)
target_link_libraries(kvx-example-batching PRIVATE kvx)

add_executable(kvx-example-paged paged_engine.c)
target_link_libraries(kvx-example-paged PRIVATE kvx)

# Unlike kvx, an engine links the loader.
find_package(Vulkan)
if(NOT Vulkan_FOUND)
  message(STATUS "kvx-example-vulkan is left out, as it needs Vulkan's loader")
  return()
endif()
add_executable(kvx-example-vulkan vulkan_engine.c)
target_link_libraries(kvx-example-vulkan PRIVATE kvx Vulkan::Vulkan)

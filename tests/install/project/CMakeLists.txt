# An engine's project. The test copies it out of the checkout, with examples/decode.c.
cmake_minimum_required(VERSION 3.20)
project(engine C)

find_package(kvx 0.1 REQUIRED)

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE kvx::kvx)

kvx_generate_library(cache SPEC cache.mlir MODEL config.json TARGETS vulkan-portable
  OPTIONS --v-bits 8)

enable_testing()
add_test(NAME decode COMMAND decode ${cache_DIRECTORY})

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(STATUS "The fuzzers need Clang, and are left out")
  return()
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(dlpack REQUIRED)
find_package(nlohmann_json REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/sanitizers.cmake)

# Builds kvx-fuzz-NAME from NAME_fuzzer.cpp and the sources that follow, named from the root.
function(kvx_add_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(kvx-fuzz-${name} entry.cpp ${name}_fuzzer.cpp ${ARGN})
  target_link_libraries(kvx-fuzz-${name} PRIVATE dlpack::dlpack nlohmann_json::nlohmann_json)
  kvx_sanitize(kvx-fuzz-${name} ${KVX_ADDRESS_SANITIZER} -fsanitize=fuzzer)
  kvx_build_only_for_full_tests(kvx-fuzz-${name})
endfunction()

kvx_add_fuzzer(workload autotune/measure/workload.cpp support/numbers.cpp)
kvx_add_fuzzer(database abi/schedule.cpp abi/tuning_db.cpp)
kvx_add_fuzzer(safetensors support/float16.cpp support/interruption.cpp
  support/pending_file.cpp support/safetensors.cpp support/terminal.cpp
  tools/run/trace.cpp)
kvx_add_fuzzer(description abi/vulkan/description.cpp)
kvx_add_fuzzer(export tests/runtime/host_driver.cpp tests/runtime/stamp_kernels.cpp
  tests/runtime/stamp_policy.cpp)
kvx_compile_again(kvx-fuzz-export kvx_runtime_internal kvx_abi)
target_compile_definitions(kvx-fuzz-export PRIVATE
  KVX_TEST_LIBRARIES="${PROJECT_BINARY_DIR}/tests/runtime/libraries")
add_dependencies(kvx-fuzz-export runtime_test)
set(formats database description export safetensors workload)

if(KVX_BUILD_COMPILER)
  # The importers use LLVM's strings, and no code of MLIR's.
  kvx_add_fuzzer(model dsl/import/transformers_config.cpp dsl/import/family.cpp dsl/import/fields.cpp
    dsl/import/config_heads.cpp
    dsl/import/gguf.cpp dsl/import/gguf_metadata.cpp dsl/import/config_json.cpp
    dsl/import/config_layers.cpp dsl/import/stated_model.cpp)
  kvx_embed(kvx-fuzz-model shippedFamilies ${PROJECT_SOURCE_DIR}/dsl/import/families.jsonc)
  target_link_libraries(kvx-fuzz-model PRIVATE kvx_mlir LLVMSupport)
  target_precompile_headers(kvx-fuzz-model PRIVATE
    ${PROJECT_SOURCE_DIR}/dsl/import/fields.h ${PROJECT_SOURCE_DIR}/dsl/dialect/limits.h)
  list(APPEND formats config gguf)
endif()

foreach(format IN LISTS formats)
  set(run Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/run.py ${format})
  # An input of `export` makes and frees whole sequences, and so is slow.
  add_test(NAME fuzz.${format} COMMAND ${run} -runs=$<IF:$<STREQUAL:${format},export>,20000,200000>)
  set_tests_properties(fuzz.${format} PROPERTIES LABELS full)
  kvx_test_with_tools(fuzz.${format})
endforeach()

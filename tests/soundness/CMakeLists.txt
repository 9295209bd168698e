find_package(dlpack REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

if(KVX_BUILD_COMPILER)
  add_test(NAME soundness.limits
    COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider test_limits.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  kvx_test_with_tools(soundness.limits)
endif()

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(STATUS "The tests with sanitizers need Clang, and are left out")
  return()
endif()
include(${PROJECT_SOURCE_DIR}/cmake/sanitizers.cmake)

# Only the runtime and the emulator are compiled again. The suites' objects are linked as they are.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(address ${KVX_ADDRESS_SANITIZER})
set(thread -fsanitize=thread)

foreach(sanitizer IN ITEMS address thread)
  add_library(kvx_${sanitizer}_objects OBJECT)
  kvx_compile_again(kvx_${sanitizer}_objects kvx_runtime_internal kvx_abi)
  kvx_sanitize(kvx_${sanitizer}_objects ${${sanitizer}})
  target_precompile_headers(kvx_${sanitizer}_objects PRIVATE
    <algorithm> <filesystem> <functional> <map> <memory> <mutex> <sstream> <unordered_map>)
endforeach()

# Linked as libkvx.so is.
add_library(kvx_address SHARED faults.cpp)
kvx_sanitize(kvx_address ${address})
target_include_directories(kvx_address SYSTEM PRIVATE
  ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
target_link_libraries(kvx_address PRIVATE kvx_address_objects PUBLIC dlpack::dlpack)
target_link_options(kvx_address PRIVATE -Wl,--wrap=dlsym -static-libstdc++ -static-libgcc
  -Wl,--version-script=${PROJECT_SOURCE_DIR}/runtime/api/exports.map)

add_library(kvx_address_emulator SHARED)
kvx_compile_again(kvx_address_emulator kvx_emulator_driver)
kvx_sanitize(kvx_address_emulator ${address})
set_target_properties(kvx_address_emulator PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET hidden)
target_link_libraries(kvx_address_emulator PRIVATE kvx_test_support)
target_link_options(kvx_address_emulator PRIVATE $<TARGET_PROPERTY:kvx_emulator_driver,LINK_OPTIONS>)
# A fiber is abandoned where it stands, and its stack used again, with no return to clear the
# poison around its variables.
target_compile_options(kvx_address_emulator PRIVATE
  $<TARGET_PROPERTY:kvx_emulator_driver,COMPILE_OPTIONS> "SHELL:-O1 -mllvm -asan-stack=0")
add_dependencies(kvx_address_emulator kvx_emulator)

# Links the objects of the test program `original` with those of another runtime, which follow.
function(kvx_relink target original sanitizer)
  get_target_property(libraries ${original} LINK_LIBRARIES)
  list(REMOVE_ITEM libraries kvx kvx_runtime_internal)
  # Of a template that both have, the linker keeps the first.
  add_executable(${target} ${ARGN} $<TARGET_OBJECTS:${original}>)
  target_link_libraries(${target} PRIVATE ${libraries})
  kvx_sanitize(${target} ${${sanitizer}})
  add_dependencies(${target} ${original} kvx_address_emulator)
endfunction()
kvx_relink(runtime_test_address runtime_test address $<TARGET_OBJECTS:kvx_address_objects>)
kvx_relink(kvx-conformance-address kvx-conformance address $<TARGET_OBJECTS:kvx_address_objects>)
kvx_relink(kvx-conformance-thread kvx-conformance thread $<TARGET_OBJECTS:kvx_thread_objects>)
kvx_build_only_for_full_tests(kvx_thread_objects kvx-conformance-thread)

kvx_relink(kvx-conformance-failing kvx-conformance address)
target_sources(kvx-conformance-failing PRIVATE failing_calls.cpp)
target_link_libraries(kvx-conformance-failing PRIVATE kvx_address)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS failing_calls.cpp)
file(STRINGS failing_calls.cpp wrapped REGEX "^KVX_WRAP")
list(TRANSFORM wrapped REPLACE "^KVX_WRAP.([a-z_]+).*" "-Wl,--wrap=\\1")
target_link_options(kvx-conformance-failing PRIVATE ${wrapped})

# Adds soundness.NAME, which runs PROGRAM's tests that FILTER names, ON the emulator or lavapipe.
function(kvx_add_sanitized_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "FULL" "PROGRAM;ON" "FILTER")
  set(test soundness.${name})
  list(JOIN arg_FILTER : filter)
  set(device --device=cuda:0)
  if(arg_ON STREQUAL lavapipe)
    set(device --device=vulkan:0)
  endif()
  if(arg_PROGRAM STREQUAL runtime_test_address)
    set(device "")
  endif()
  add_test(NAME ${test}
    COMMAND ${arg_PROGRAM} ${device} --gtest_filter=${filter} --gtest_fail_if_no_test_selected)
  set_property(TEST ${test} PROPERTY ENVIRONMENT
    ASAN_OPTIONS=handle_abort=1:allocator_may_return_null=1
    LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leak.supp
    UBSAN_OPTIONS=print_stacktrace=1
    TSAN_OPTIONS=halt_on_error=1:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/thread.supp
    # An unloaded driver's globals would count as leaks.
    VK_LOADER_DISABLE_DYNAMIC_LIBRARY_UNLOADING=1
    VK_DRIVER_FILES=${KVX_LAVAPIPE_MANIFEST}
    ${KVX_QUICK_LAVAPIPE}
    KVX_CACHE_DIR=${PROJECT_BINARY_DIR}/test-shaders128)
  kvx_test_with_tools(${test})
  if(arg_ON STREQUAL emulator)
    if(NOT arg_PROGRAM STREQUAL kvx-conformance-thread)
      set(sanitized LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR})
    endif()
    kvx_test_on_emulator(${test})
    set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION ${sanitized})
  endif()
  if(arg_FULL)
    set_tests_properties(${test} PROPERTIES LABELS full TIMEOUT 7200)
  endif()
endfunction()

set(two_kinds Smoke.KeysGroupedAlongTokens Smoke.EvictionByEachHead)
kvx_add_sanitized_test(address.runtime PROGRAM runtime_test_address ON emulator FILTER -*Random*)
kvx_add_sanitized_test(address.runtime_full FULL PROGRAM runtime_test_address ON emulator FILTER *)
kvx_add_sanitized_test(address.emulator PROGRAM kvx-conformance-address ON emulator
  FILTER Smoke.* Graph.ServesOther* Export.WithAny* PoolIsFull.* Soundness/*/kivi Soundness/*/h2o)
kvx_add_sanitized_test(address.emulator_full FULL PROGRAM kvx-conformance-address ON emulator
  FILTER -Full*)
kvx_add_sanitized_test(address.lavapipe PROGRAM kvx-conformance-address ON lavapipe
  FILTER ${two_kinds})
kvx_add_sanitized_test(address.lavapipe_full FULL PROGRAM kvx-conformance-address ON lavapipe
  FILTER PoolIsFull.*)

# q4_0's library has a tuning database.
kvx_add_sanitized_test(allocations.emulator PROGRAM kvx-conformance-failing ON emulator
  FILTER ${two_kinds} Smoke.KeysGroupedAlongChannels Smoke.Window* CallersMemory.Holds*)
kvx_add_sanitized_test(allocations.emulator_full FULL PROGRAM kvx-conformance-failing ON emulator
  FILTER Smoke.* Soundness/Soaked.* Window.* Evicting.Beams* Evicting.Drafts*
    Export.GoesOn* Rewinds.* Hints.Come*)
kvx_add_sanitized_test(allocations.lavapipe PROGRAM kvx-conformance-failing ON lavapipe
  FILTER ${two_kinds})

foreach(device IN ITEMS emulator lavapipe)
  kvx_add_sanitized_test(threads.${device} FULL PROGRAM kvx-conformance-thread ON ${device}
    FILTER Threads.*)
endforeach()

find_package(GTest REQUIRED)
include(GoogleTest)

# Apart from lib/, so that only the tests that ask for it find the stand-in libcuda.so.1.
set(KVX_EMULATOR_DIR ${PROJECT_BINARY_DIR}/emulator)

# Puts the built tools first on the PATH of the named tests.
function(kvx_test_with_tools)
  set_property(TEST ${ARGN} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endfunction()

# For tests that spend their time in lavapipe's compiler, which is quickest with subgroups of 4 and
# no optimization.
set(KVX_QUICK_LAVAPIPE LP_NATIVE_VECTOR_WIDTH=128 GALLIVM_PERF=nopt
  MESA_SHADER_CACHE_DIR=${PROJECT_BINARY_DIR}/test-shaders128)

# Makes cuda:0 the emulator for the named tests, and has kvx-gen compile for it.
function(kvx_test_on_emulator)
  set_property(TEST ${ARGN} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    LD_LIBRARY_PATH=path_list_prepend:${KVX_EMULATOR_DIR}
    KVX_NVRTC=set:${KVX_EMULATOR_DIR}/libnvrtc.so)
endfunction()

# Leaves programs that only the `full` tests run out of the default build.
add_custom_target(full_tests)
function(kvx_build_only_for_full_tests)
  set_target_properties(${ARGN} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(full_tests ${ARGN})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

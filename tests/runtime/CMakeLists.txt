# None of this needs the compiler.
set(libraries ${CMAKE_CURRENT_BINARY_DIR}/libraries)

add_executable(runtime_test
  arguments_test.cpp cache_fixture.cpp cache_test.cpp drivers_test.cpp host_driver.cpp
  library_test.cpp planner_test.cpp schedule_choice_test.cpp policy_test.cpp pool_test.cpp stamp_kernels.cpp
  stamp_policy.cpp target_choice_test.cpp tuning_test.cpp vulkan_test.cpp)
target_include_directories(runtime_test SYSTEM PRIVATE ${KVX_VULKAN_INCLUDE_DIR})
target_link_libraries(runtime_test PRIVATE kvx_runtime_internal kvx_test_support GTest::gtest_main)
target_compile_definitions(runtime_test PRIVATE KVX_TEST_LIBRARIES="${libraries}")
# Optimizing would cost more time in the build than it saves in the run.
target_compile_options(runtime_test PRIVATE -O0)
add_dependencies(runtime_test kvx_emulator)

function(kvx_add_described_library variant)
  add_library(kvx_described_${variant} MODULE described_library.cpp)
  target_compile_definitions(kvx_described_${variant} PRIVATE ${ARGN})
  set_target_properties(kvx_described_${variant} PROPERTIES
    OUTPUT_NAME kvx_stamps LIBRARY_OUTPUT_DIRECTORY ${libraries}/${variant})
  add_dependencies(runtime_test kvx_described_${variant})
endfunction()
kvx_add_described_library(good)
kvx_add_described_library(renamed NAME="renamed")
kvx_add_described_library(future VERSION=999)
kvx_add_described_library(foreign QUERY=kvx_something_else)
kvx_add_described_library(invalid CLASS_OF_LAYER=0,1,2)
kvx_add_described_library(earlier VERSION=1)
kvx_add_described_library(later_field LATER_FIELD=1)
# It ends before its policy.
kvx_add_described_library(shorter LIBRARY_BYTES=64 WHEN=KVX_ABI_ALWAYS SCOPE=KVX_ABI_EACH_HEAD)
kvx_add_described_library(hybrid CLASS_OF_LAYER=0,KVX_ABI_NO_CLASS,1 WINDOWED_KV_HEADS=1)
kvx_add_described_library(two_targets OTHER_TARGET="fast")
kvx_add_described_library(always WHEN=KVX_ABI_ALWAYS SCOPE=KVX_ABI_EACH_HEAD)
kvx_add_described_library(prompt WHEN=KVX_ABI_AFTER_PROMPT SCOPE=KVX_ABI_EACH_HEAD)
kvx_add_described_library(shared WHEN=KVX_ABI_ALWAYS SCOPE=KVX_ABI_SHARED_BUDGET)
kvx_add_described_library(one_set WHEN=KVX_ABI_ALWAYS SCOPE=KVX_ABI_ONE_SET)

add_test(NAME runtime.behaviour COMMAND runtime_test)
kvx_test_on_emulator(runtime.behaviour)

add_test(NAME runtime.footprint COMMAND ${CMAKE_COMMAND}
  -DLIBRARY=$<TARGET_FILE:kvx> -DSTRIPPED=${CMAKE_CURRENT_BINARY_DIR}/stripped.so
  -DHEADER=${PROJECT_SOURCE_DIR}/runtime/include/kvx/kvx.h
  -DSTRIP=${CMAKE_STRIP} -DREADELF=${CMAKE_READELF} -DNM=${CMAKE_NM}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/footprint.cmake)

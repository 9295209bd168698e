if(NOT KVX_BUILD_COMPILER)
  return()
endif()

find_program(KVX_LIT lit REQUIRED)
add_test(NAME codegen.lit COMMAND ${KVX_LIT} --verbose ${CMAKE_CURRENT_SOURCE_DIR}
  --param output=${CMAKE_CURRENT_BINARY_DIR} --path ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
  --path ${LLVM_TOOLS_BINARY_DIR} --path ${LLVM_INSTALL_PREFIX}/libexec/llvm)

add_executable(codegen_test execution_test.cpp)
kvx_use_mlir(codegen_test)
target_link_libraries(codegen_test PRIVATE kvx_backends kvx_kernels kvx_runtime_internal GTest::gtest_main)
target_compile_definitions(codegen_test PRIVATE KVX_KERNEL_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME codegen.execution COMMAND codegen_test)
kvx_test_on_emulator(codegen.execution)

add_executable(page_layout_test page_layout_test.cpp)
target_link_libraries(page_layout_test PRIVATE kvx_kernels GTest::gtest_main)
add_test(NAME codegen.page_layout COMMAND page_layout_test)

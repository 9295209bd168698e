if(NOT KVX_BUILD_COMPILER)
  return()
endif()

find_program(KVX_LIT lit REQUIRED)
add_test(NAME dialect.lit COMMAND ${KVX_LIT} --verbose ${CMAKE_CURRENT_SOURCE_DIR}
  --param output=${CMAKE_CURRENT_BINARY_DIR} --path ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
  --path ${LLVM_TOOLS_BINARY_DIR} --path ${LLVM_INSTALL_PREFIX}/libexec/llvm)

add_executable(dialect_test load_test.cpp overrides_test.cpp)
kvx_use_mlir(dialect_test)
target_link_libraries(dialect_test PRIVATE kvx_dsl GTest::gmock GTest::gtest_main)
add_test(NAME dialect.load COMMAND dialect_test)

if(NOT KVX_BUILD_COMPILER)
  return()
endif()

add_executable(import_test transformers_config_test.cpp configuration_test.cpp gguf_test.cpp)
kvx_use_mlir(import_test)
target_link_libraries(import_test PRIVATE kvx_dsl GTest::gmock GTest::gtest_main)
add_test(NAME import COMMAND import_test)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvx-conformance ${sources})
# The reference's inputs are made up here, so this is optimized in every kind of build too.
target_compile_options(kvx-conformance PRIVATE -O2 -ffp-contract=off)
target_include_directories(kvx-conformance SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR})
target_link_libraries(kvx-conformance PRIVATE
  kvx kvx_reference kvx_test_support kvx_cli GTest::gmock ${CMAKE_DL_LIBS})

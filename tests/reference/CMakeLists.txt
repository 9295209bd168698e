add_library(kvx_reference STATIC
  choice.cpp evictor.cpp format.cpp layout.cpp ledger.cpp numbers.cpp policy.cpp presets.cpp
  random_layout.cpp random_policy.cpp shared_means.cpp store.cpp stream.cpp)
# Formats round after every operation. Optimized in every kind of build: long streams pass here.
target_compile_options(kvx_reference PRIVATE -O2 -ffp-contract=off)

add_executable(kvx_reference_test eviction_test.cpp reference_test.cpp)
target_link_libraries(kvx_reference_test PRIVATE kvx_reference GTest::gtest_main)
add_test(NAME reference COMMAND kvx_reference_test)

find_path(KVX_CUDA_INCLUDE_DIR cuda.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED)
find_program(KVX_EMULATOR_COMPILER clang++ REQUIRED)
configure_file(kvx_prelude.cuh ${KVX_EMULATOR_DIR}/kvx_prelude.cuh COPYONLY)

add_library(kvx_emulator_nvrtc SHARED nvrtc.cpp)
set_target_properties(kvx_emulator_nvrtc PROPERTIES OUTPUT_NAME nvrtc)

add_library(kvx_emulator_driver SHARED
  driver_device.cpp driver_memory.cpp driver_streams.cpp fiber.cpp grid.cpp memory.cpp module.cpp
  numbers.cpp shared_memory.cpp stream.cpp wrappers.cpp)
set_target_properties(kvx_emulator_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(kvx_emulator_driver PRIVATE kvx_test_support ${CMAKE_DL_LIBS})
target_compile_definitions(kvx_emulator_driver PRIVATE
  KVX_EMULATOR_DIR="${KVX_EMULATOR_DIR}" KVX_EMULATOR_COMPILER="${KVX_EMULATOR_COMPILER}")
# Optimized in every kind of build: kernels spend their time here.
target_compile_options(kvx_emulator_driver PRIVATE
  -O2 -march=x86-64-v3 -ffp-contract=off -fno-semantic-interposition)
target_link_options(kvx_emulator_driver PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete)

foreach(library kvx_emulator_nvrtc kvx_emulator_driver)
  target_include_directories(${library} SYSTEM PUBLIC ${KVX_CUDA_INCLUDE_DIR})
  set_target_properties(${library} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${KVX_EMULATOR_DIR} CXX_VISIBILITY_PRESET hidden)
endforeach()
add_custom_target(kvx_emulator DEPENDS kvx_emulator_nvrtc kvx_emulator_driver)

add_executable(kvx_emulator_test emulator_test.cpp)
target_link_libraries(kvx_emulator_test PRIVATE
  kvx_emulator_driver kvx_emulator_nvrtc GTest::gtest_main)
add_test(NAME emulator COMMAND kvx_emulator_test)
kvx_test_on_emulator(emulator)

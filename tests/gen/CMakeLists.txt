if(NOT KVX_BUILD_COMPILER)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)

add_library(kvx_fake_nvrtc MODULE fake_nvrtc.cpp)
target_include_directories(kvx_fake_nvrtc SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR})
set_target_properties(kvx_fake_nvrtc PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

function(kvx_add_gen_test name)
  add_test(NAME gen.${name}
    COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider ${ARGN}
      --fake-nvrtc=$<TARGET_FILE:kvx_fake_nvrtc> --emulator=${KVX_EMULATOR_DIR}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  kvx_test_with_tools(gen.${name})
endfunction()

foreach(suite IN ITEMS devices flags plan output schedules eviction config compiler docs)
  kvx_add_gen_test(${suite} test_${suite}.py -m "not full")
endforeach()

kvx_add_gen_test(every_preset -m full)
set_tests_properties(gen.every_preset PROPERTIES LABELS full TIMEOUT 3000)

find_package(Python REQUIRED COMPONENTS Interpreter)

function(kvx_add_tool_test name)
  add_test(NAME tools.${name}
    COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  kvx_test_with_tools(tools.${name})
  set_property(TEST tools.${name} APPEND PROPERTY ENVIRONMENT ${KVX_QUICK_LAVAPIPE})
endfunction()

foreach(suite IN ITEMS run bench check tune tune_prompts database eviction examples flags signals paged)
  kvx_add_tool_test(${suite} test_${suite}.py -m "not full")
endforeach()
kvx_add_tool_test(full -m full)
set_tests_properties(tools.full PROPERTIES LABELS full)

add_executable(kvx-search-test search_test.cpp)
target_link_libraries(kvx-search-test PRIVATE kvx_tuner GTest::gtest_main)
add_test(NAME tools.search COMMAND kvx-search-test)

# Ray has an environment of its own, which `./dev test --full` installs.
add_test(NAME tools.fleet
  COMMAND ${PROJECT_SOURCE_DIR}/.tools/ray/bin/python -B -m pytest -q -p no:cacheprovider fleet_cases.py
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
kvx_test_with_tools(tools.fleet)
set_tests_properties(tools.fleet PROPERTIES LABELS full)

# CUDA graphs and events, which Vulkan's runs do not reach.
kvx_add_tool_test(cuda_emulator -m graphs --target sm_90 --device cuda:0)
kvx_test_on_emulator(tools.cuda_emulator)

if(NOT KVX_BUILD_COMPILER)
  return()
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)

add_test(NAME compatibility
  COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_property(TEST compatibility PROPERTY ENVIRONMENT_MODIFICATION
  KVX_PREFIX=set:${PROJECT_BINARY_DIR}
  PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python)
kvx_test_with_tools(compatibility)

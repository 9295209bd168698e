if(NOT KVX_BUILD_COMPILER)
  return()
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)

function(kvx_add_install_test name marks)
  add_test(NAME ${name}
    COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider -m ${marks} test_install.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_property(TEST ${name} PROPERTY ENVIRONMENT KVX_PREFIX=${PROJECT_BINARY_DIR})
endfunction()

kvx_add_install_test(install "not full")
kvx_add_install_test(install.runtime_alone full)
set_tests_properties(install.runtime_alone PROPERTIES LABELS full)

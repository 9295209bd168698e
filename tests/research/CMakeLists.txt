foreach(suite IN ITEMS kvpress lm_eval peft)
  add_test(NAME research.${suite}
    COMMAND ${PROJECT_SOURCE_DIR}/.tools/research/bin/python -B -m pytest -q -rs -p no:cacheprovider
      test_${suite}.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(research.${suite} PROPERTIES LABELS full TIMEOUT 7200)
  set_property(TEST research.${suite} PROPERTY ENVIRONMENT_MODIFICATION
    KVX_PREFIX=set:${PROJECT_BINARY_DIR}
    PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python
    PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/tests/python)
endforeach()

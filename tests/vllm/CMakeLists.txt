foreach(suite IN ITEMS engine models refusals server)
  add_test(NAME vllm.${suite}
    COMMAND ${PROJECT_SOURCE_DIR}/.tools/vllm/bin/python -m pytest -q -rs -p no:cacheprovider
      test_${suite}.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(vllm.${suite} PROPERTIES LABELS full TIMEOUT 7200)
  # Every engine is a new process, which would otherwise compile thousands of Python files.
  set_property(TEST vllm.${suite} PROPERTY ENVIRONMENT_MODIFICATION
    KVX_PREFIX=set:${PROJECT_BINARY_DIR}
    PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python
    PYTHONDONTWRITEBYTECODE=unset:
    PYTHONPYCACHEPREFIX=set:${CMAKE_CURRENT_BINARY_DIR}/bytecode)
endforeach()

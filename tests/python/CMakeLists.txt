find_package(Python REQUIRED COMPONENTS Interpreter)

function(kvx_add_python_test name)
  add_test(NAME python.${name}
    COMMAND Python::Interpreter -B -m pytest -q -rs -p no:cacheprovider ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_property(TEST python.${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    KVX_PREFIX=set:${PROJECT_BINARY_DIR}
    PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python
    OMP_NUM_THREADS=set:1)
endfunction()

kvx_add_python_test(package -m "not full"
  test_arrays.py test_cache.py test_compile.py test_startup.py test_torch.py)
kvx_add_python_test(paged test_paged.py test_vllm_settings.py)
kvx_add_python_test(transformers -m "not full"
  test_eviction.py test_families.py test_hf.py test_hf_attention.py test_hf_compiled.py
  test_scripts.py test_todays_models.py)
kvx_add_python_test(research -m "not full"
  test_attach.py test_graphs.py test_hints.py test_saving.py test_scores.py test_streaming.py)
kvx_add_python_test(pretrained -m "not full" test_pretrained.py)
kvx_add_python_test(eval -m "not full" test_eval.py test_eval_fit.py test_eval_outputs.py)
kvx_add_python_test(kvcachex -m "not full" test_kvcachex.py test_kvcachex_cache.py)
kvx_add_python_test(wheel -m "not full" test_wheel.py)
kvx_add_python_test(cuda_emulator -m cuda --device cuda:0)
kvx_test_on_emulator(python.cuda_emulator)
kvx_add_python_test(full -m full --ignore test_wheel.py)
kvx_add_python_test(full_wheel -m full test_wheel.py -k "not oldest")
kvx_add_python_test(full_wheel_oldest -m full test_wheel.py -k oldest)
set_tests_properties(python.full python.full_wheel python.full_wheel_oldest
  PROPERTIES LABELS full TIMEOUT 7200)

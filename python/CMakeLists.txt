configure_file(kvx-eval.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/kvx-eval COPYONLY)

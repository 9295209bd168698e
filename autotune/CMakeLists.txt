add_library(kvx_measure STATIC rig.cpp timing.cpp workload.cpp)
target_link_libraries(kvx_measure PUBLIC kvx_tool_support kvx_runtime_internal)

add_executable(kvx-bench host_cost.cpp kvx_bench.cpp)
target_link_libraries(kvx-bench PRIVATE kvx_measure kvx_tool_support)

add_library(kvx_search STATIC search.cpp)
target_link_libraries(kvx_search PUBLIC kvx_tuning_db)

add_executable(kvx-tune
  database_commands.cpp
  database_file.cpp
  generator.cpp
  journal.cpp
  kvx_tune.cpp
  output_check.cpp
  prompt_check.cpp
  recycling_driver.cpp
  report.cpp
  search_summary.cpp
  store_check.cpp
  tuner.cpp
  worker.cpp
  worker_main.cpp)
target_link_libraries(kvx-tune PRIVATE kvx_measure kvx_search kvx_tool_support)

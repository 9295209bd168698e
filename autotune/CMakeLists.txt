find_package(dlpack REQUIRED)
find_package(nlohmann_json REQUIRED)

# Apart, since kvx-run needs it and does not look behind the C API.
add_library(kvx_float64_attention STATIC check/attention.cpp)
target_link_libraries(kvx_float64_attention PUBLIC dlpack::dlpack)

add_library(kvx_measure STATIC
  measure/filled_pool.cpp
  measure/host_cost.cpp
  measure/recycling_driver.cpp
  measure/rig.cpp
  measure/timing.cpp
  measure/workload.cpp)
target_link_libraries(kvx_measure PUBLIC kvx_cli kvx_handles kvx_runtime_internal)

add_library(kvx_tuner STATIC
  check/output_check.cpp
  check/prompt_check.cpp
  check/store_check.cpp
  database/database_file.cpp
  database/report.cpp
  search/generator.cpp
  search/journal.cpp
  search/search.cpp
  search/tuner.cpp
  worker/worker.cpp
  worker/worker_main.cpp)
target_link_libraries(kvx_tuner PUBLIC kvx_float64_attention kvx_measure)

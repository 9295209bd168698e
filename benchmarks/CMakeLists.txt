add_executable(kvx-eviction-memory eviction_memory.cpp)
target_link_libraries(kvx-eviction-memory PRIVATE kvx_float64_attention kvx_measure)

add_executable(kvx-tuning-lookup tuning_lookup.cpp)
target_link_libraries(kvx-tuning-lookup PRIVATE kvx_abi)

add_executable(kvx-eviction-memory eviction_memory.cpp)
target_link_libraries(kvx-eviction-memory PRIVATE kvx_measure kvx_tool_support)

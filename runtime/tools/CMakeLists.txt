find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Child processes, and the signals that stop a command.
add_library(kvx_process STATIC interruption.cpp process.cpp)

# Link this in place of CLI11::CLI11, whose headers take ten seconds to compile for each user.
add_library(kvx_cli STATIC cli11.cpp flags.cpp numbers.cpp)
target_compile_definitions(kvx_cli PUBLIC CLI11_COMPILE)
target_link_libraries(kvx_cli PUBLIC CLI11::CLI11 kvx_process)

# What the commands and the examples share. It calls the C API, and its users say which of the
# runtime's two builds provides that.
add_library(kvx_tool_support OBJECT api.cpp attention.cpp float16.cpp pending_file.cpp terminal.cpp)
target_link_libraries(kvx_tool_support PUBLIC kvx_cli dlpack::dlpack nlohmann_json::nlohmann_json)
# The commands are copied to GPU machines, whose C++ library may be older.
target_link_options(kvx_tool_support INTERFACE -static-libstdc++ -static-libgcc)

add_executable(kvx-run kvx_run.cpp replay.cpp safetensors.cpp trace.cpp)
target_link_libraries(kvx-run PRIVATE kvx_tool_support kvx)

find_package(CLI11 REQUIRED)
find_package(dlpack REQUIRED)
find_package(nlohmann_json REQUIRED)

# Child processes, and the signals that stop a command.
add_library(kvx_process STATIC interruption.cpp process.cpp)

# Link this in place of CLI11::CLI11, whose headers take ten seconds to compile for each user.
add_library(kvx_cli STATIC cli11.cpp flags.cpp numbers.cpp terminal.cpp)
target_compile_definitions(kvx_cli PUBLIC CLI11_COMPILE)
target_link_libraries(kvx_cli PUBLIC CLI11::CLI11 kvx_process)

add_library(kvx_files STATIC float16.cpp pending_file.cpp safetensors.cpp)
target_link_libraries(kvx_files PUBLIC kvx_process dlpack::dlpack nlohmann_json::nlohmann_json)

find_package(nlohmann_json REQUIRED)

add_library(kvx_abi STATIC
  class_layout.cpp
  schedule.cpp
  tuning_db.cpp
  vulkan/capabilities.cpp
  vulkan/description.cpp
  vulkan/paths.cpp)
target_link_libraries(kvx_abi PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(kvx_abi PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# find_package(kvx): the target kvx::kvx, the commands as kvx::kvx-gen and so on, and
# kvx_generate_library.
if(CMAKE_VERSION VERSION_LESS 3.20)
  set(kvx_FOUND FALSE)
  set(kvx_NOT_FOUND_MESSAGE "kvx needs CMake 3.20 or later")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/kvx-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/kvx_generate.cmake)

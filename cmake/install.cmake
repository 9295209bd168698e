# What other projects get: from `cmake --install`, and under the same names from add_subdirectory.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, under the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/kvx_generate.cmake)

# Every path in the installed files is relative, so the tree can be moved.
file(RELATIVE_PATH bin_to_lib /${CMAKE_INSTALL_BINDIR} /${CMAKE_INSTALL_LIBDIR})
file(RELATIVE_PATH pkgconfig_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/kvx)
# Apart, so that it replaces no DLPack that is installed already.
set(bundled ${CMAKE_INSTALL_INCLUDEDIR}/kvx/bundled)

add_library(kvx::kvx ALIAS kvx)
set_property(TARGET kvx PROPERTY INTERFACE_LINK_LIBRARIES $<BUILD_INTERFACE:dlpack::dlpack>)
install(TARGETS kvx EXPORT kvx INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${bundled})

foreach(command IN ITEMS kvx-bench kvx-check kvx-gen kvx-opt kvx-run kvx-tune)
  if(NOT TARGET ${command})
    continue()
  endif()
  add_executable(kvx::${command} ALIAS ${command})
  set_target_properties(${command} PROPERTIES
    INSTALL_RPATH $ORIGIN/${bin_to_lib} INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${command} EXPORT kvx)
endforeach()

install(DIRECTORY ${PROJECT_SOURCE_DIR}/runtime/include/kvx TYPE INCLUDE)
find_file(KVX_DLPACK_HEADER dlpack/dlpack.h REQUIRED HINTS ${dlpack_DIR}/../../../include)
install(FILES ${KVX_DLPACK_HEADER} DESTINATION ${bundled}/dlpack)

# A release keeps what earlier ones offered.
write_basic_package_version_file(kvx-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(${CMAKE_CURRENT_LIST_DIR}/kvx.pc.in kvx.pc @ONLY)
install(EXPORT kvx NAMESPACE kvx:: FILE kvx-targets.cmake DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/kvx-config.cmake ${CMAKE_CURRENT_LIST_DIR}/kvx_generate.cmake
  ${PROJECT_BINARY_DIR}/kvx-config-version.cmake DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/kvx.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)

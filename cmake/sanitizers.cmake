# The tests compile some sources a second time, with Clang's sanitizers.
include_guard()

set(KVX_ADDRESS_SANITIZER -fsanitize=address,undefined -fno-sanitize-recover=all CACHE INTERNAL "")

# Adds the sources of other targets to `target`, with what they need to compile.
function(kvx_compile_again target)
  foreach(original IN LISTS ARGN)
    get_target_property(sources ${original} SOURCES)
    get_target_property(folder ${original} SOURCE_DIR)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
      target_sources(${target} PRIVATE ${source})
    endforeach()
    target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:${original},INCLUDE_DIRECTORIES>)
    target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:${original},COMPILE_DEFINITIONS>)
    get_target_property(generators ${original} MANUALLY_ADDED_DEPENDENCIES)
    if(generators)
      add_dependencies(${target} ${generators})
    endif()
  endforeach()
endfunction()

# Unoptimized, since compiling costs more than the runs do.
function(kvx_sanitize target)
  target_compile_options(${target} PRIVATE ${ARGN} -O0 -gline-tables-only -UNDEBUG)
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

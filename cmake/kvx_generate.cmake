# kvx_generate_library(<name> SPEC <file> | PRESET <name>
#                      [MODEL <path>] [TARGETS <target>...] [DATABASES <file>...]
#                      [OPTIONS <flag>...] [OUTPUT_DIRECTORY <folder>])
#
# Adds a target that runs kvx-gen, and sets <name>_DIRECTORY to the folder for kvx_library_load.
function(kvx_generate_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg ""
    "SPEC;PRESET;MODEL;OUTPUT_DIRECTORY" "TARGETS;DATABASES;OPTIONS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kvx_generate_library: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  elseif(DEFINED arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "kvx_generate_library: no value for ${arg_KEYWORDS_MISSING_VALUES}")
  endif()

  if(DEFINED arg_SPEC AND NOT DEFINED arg_PRESET)
    cmake_path(ABSOLUTE_PATH arg_SPEC OUTPUT_VARIABLE inputs)
    set(flags ${inputs})
  elseif(DEFINED arg_PRESET AND NOT DEFINED arg_SPEC)
    set(inputs "")
    set(flags --preset=${arg_PRESET})
  else()
    message(FATAL_ERROR "kvx_generate_library: give either SPEC or PRESET")
  endif()
  if(DEFINED arg_MODEL)
    cmake_path(ABSOLUTE_PATH arg_MODEL)
    if(IS_DIRECTORY ${arg_MODEL})
      cmake_path(APPEND arg_MODEL config.json)
    endif()
    list(APPEND inputs ${arg_MODEL})
    list(APPEND flags --model=${arg_MODEL})
  endif()
  foreach(database IN LISTS arg_DATABASES)
    cmake_path(ABSOLUTE_PATH database)
    list(APPEND inputs ${database})
    list(APPEND flags --db=${database})
  endforeach()
  if(DEFINED arg_TARGETS)
    list(JOIN arg_TARGETS , targets)
    list(APPEND flags --target=${targets})
  endif()

  if(NOT DEFINED arg_OUTPUT_DIRECTORY)
    set(arg_OUTPUT_DIRECTORY kvx/${name})
  endif()
  cmake_path(ABSOLUTE_PATH arg_OUTPUT_DIRECTORY BASE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    NORMALIZE OUTPUT_VARIABLE folder)

  # A runtime that was built alone takes the compiler from elsewhere, such as the wheel.
  set(generator kvx::kvx-gen)
  if(NOT TARGET kvx::kvx-gen)
    find_program(KVX_GEN kvx-gen REQUIRED)
    set(generator ${KVX_GEN})
  endif()

  # Not the manifest as the output: cleaning would remove it, and kvx-gen then refuses the folder.
  add_custom_command(OUTPUT ${folder}/spec.mlir
    COMMAND ${generator} ${flags} ${arg_OPTIONS} --output=${folder}
    DEPENDS ${generator} ${inputs} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMENT "Generating kvx library ${name}" VERBATIM)
  add_custom_target(${name} ALL DEPENDS ${folder}/spec.mlir)
  set(${name}_DIRECTORY ${folder} PARENT_SCOPE)
endfunction()

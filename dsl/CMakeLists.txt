add_library(kvx_dsl STATIC
  clauses.cpp
  design.cpp
  dialects.cpp
  kvx_dialect.cpp
  kvx_syntax.cpp
  kvx_verify.cpp
  lane/lane.cpp
  limits.cpp
  load.cpp
  resolve.cpp
  resolve_layouts.cpp
  resolve_model.cpp
  text_file.cpp)
kvx_use_mlir(kvx_dsl)
kvx_tablegen(kvx_dsl lane/lane lane)
kvx_tablegen(kvx_dsl kvx kvx)
target_link_libraries(kvx_dsl PUBLIC
  MLIRArithDialect MLIRGPUDialect MLIRIR MLIRMathDialect MLIRParser MLIRSCFDialect MLIRVectorDialect)

# Defines `function` of shipped.h to give every .mlir file in `folder`.
function(kvx_embed function folder)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.mlir)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(path IN LISTS files)
    cmake_path(GET path STEM name)
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"mlir(${text})mlir\"},\n")
  endforeach()
  configure_file(shipped.cpp.in ${function}.cpp @ONLY)
  target_sources(kvx_dsl PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
endfunction()
kvx_embed(shippedPresets presets)
kvx_embed(shippedFormats presets/formats)

add_executable(kvx-opt kvx_opt.cpp)
kvx_use_mlir(kvx-opt)
target_link_libraries(kvx-opt PRIVATE kvx_dsl MLIROptLib MLIRTransforms)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(yaml-cpp 0.8 REQUIRED)

add_library(kvx_dsl STATIC
  dialect/cache_ops.cpp
  dialect/clauses.cpp
  dialect/dialects.cpp
  dialect/format_ops.cpp
  dialect/kvx_dialect.cpp
  dialect/limits.cpp
  dialect/policy_ops.cpp
  dialect/rules.cpp
  dialect/syntax_errors.cpp
  import/config_heads.cpp
  import/config_json.cpp
  import/config_layers.cpp
  import/configuration.cpp
  import/family.cpp
  import/fields.cpp
  import/gguf.cpp
  import/gguf_metadata.cpp
  import/import.cpp
  import/settings.cpp
  import/stated_model.cpp
  import/transformers_config.cpp
  import/yaml.cpp
  resolve/design.cpp
  resolve/load.cpp
  resolve/resolve.cpp
  resolve/resolve_eviction.cpp
  resolve/resolve_layouts.cpp
  resolve/resolve_model.cpp
  text_file.cpp)
kvx_use_mlir(kvx_dsl)
kvx_tablegen(kvx_dsl dialect/kvx kvx)
target_link_libraries(kvx_dsl PUBLIC
  MLIRArithDialect MLIRGPUDialect MLIRIR MLIRMathDialect MLIRParser MLIRSCFDialect MLIRVectorDialect
  nlohmann_json::nlohmann_json)
target_link_libraries(kvx_dsl PRIVATE yaml-cpp::yaml-cpp)

# Defines `function`, like those of shipped.h, to give every file that matches `pattern`.
function(kvx_embed target function pattern)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(path IN LISTS files)
    cmake_path(GET path STEM name)
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"mlir(${text})mlir\"},\n")
  endforeach()
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shipped.cpp.in ${function}.cpp @ONLY)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
endfunction()
kvx_embed(kvx_dsl shippedPresets presets/*.mlir)
kvx_embed(kvx_dsl shippedFormats presets/formats/*.mlir)
kvx_embed(kvx_dsl shippedPolicies presets/policies/*.mlir)
kvx_embed(kvx_dsl shippedConfiguration import/configuration/*)
kvx_embed(kvx_dsl shippedFamilies import/families.jsonc)

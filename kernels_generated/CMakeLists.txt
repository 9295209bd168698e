# `stock_libraries` writes a library of every preset to out/PRESET.
set(KVX_STOCK_FLAGS "--layers 32 --q-heads 32 --kv-heads 8 --head-dim 128 --target sm_90,vulkan"
  CACHE STRING "kvx-gen's flags for the stock libraries")
separate_arguments(flags UNIX_COMMAND "${KVX_STOCK_FLAGS}")

file(GLOB presets CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/dsl/presets/*.mlir)
foreach(path IN LISTS presets)
  cmake_path(GET path STEM preset)
  set(folder ${CMAKE_CURRENT_SOURCE_DIR}/out/${preset})
  # Not the manifest as the output: cleaning would remove it, and kvx-gen then refuses the folder.
  add_custom_command(OUTPUT ${folder}/spec.mlir DEPENDS kvx-gen VERBATIM
    COMMAND kvx-gen --preset ${preset} ${flags} -o ${folder})
  list(APPEND libraries ${folder}/spec.mlir)
endforeach()
add_custom_target(stock_libraries DEPENDS ${libraries})

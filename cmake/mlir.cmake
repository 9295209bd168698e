# MLIR 21, linked statically. A target that includes MLIR's headers calls kvx_use_mlir(TARGET).

find_package(MLIR 21.1 REQUIRED CONFIG)

# Packaged MLIR archives ask for the whole of libLLVM.so; these few archives are all they use of it.
llvm_map_components_to_libnames(kvx_llvm_archives
  Support Core AsmParser BinaryFormat BitReader BitWriter TargetParser)
foreach(library IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(dependencies ${library} INTERFACE_LINK_LIBRARIES)
  if("LLVM" IN_LIST dependencies)
    list(REMOVE_ITEM dependencies LLVM)
    set_target_properties(${library} PROPERTIES
      INTERFACE_LINK_LIBRARIES "${dependencies};${kvx_llvm_archives}")
  endif()
endforeach()

separate_arguments(kvx_llvm_definitions UNIX_COMMAND "${LLVM_DEFINITIONS}")
add_library(kvx_mlir INTERFACE)
target_include_directories(kvx_mlir SYSTEM INTERFACE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_compile_definitions(kvx_mlir INTERFACE ${kvx_llvm_definitions})
# Executables would get -fPIE, and could not then share the libraries' precompiled header.
# Tablegen's output leaves parameters unused.
target_compile_options(kvx_mlir INTERFACE -fPIC -Wno-unused-parameter)
target_link_options(kvx_mlir INTERFACE -Wl,--as-needed)

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/mlir_headers.cpp CONTENT "")
add_library(kvx_mlir_headers OBJECT ${PROJECT_BINARY_DIR}/mlir_headers.cpp)
target_link_libraries(kvx_mlir_headers PRIVATE kvx_mlir)
target_precompile_headers(kvx_mlir_headers PRIVATE
  <mlir/Dialect/Arith/IR/Arith.h>
  <mlir/Dialect/GPU/IR/GPUDialect.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/Dialect/Vector/IR/VectorOps.h>
  <mlir/IR/Builders.h>
  <mlir/IR/BuiltinOps.h>
  <mlir/IR/OpImplementation.h>)

function(kvx_use_mlir target)
  target_link_libraries(${target} PUBLIC kvx_mlir)
  target_precompile_headers(${target} REUSE_FROM kvx_mlir_headers)
endfunction()

# Generates STEM_{dialect,enums,ops}.{h,cpp}.inc in the build folder from STEM_ops.td.
function(kvx_tablegen target stem dialect)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${stem}_ops.td)
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  set(suffixes dialect.h dialect.cpp enums.h enums.cpp ops.h ops.cpp)
  set(generators dialect-decls dialect-defs enum-decls enum-defs op-decls op-defs)
  foreach(suffix generator IN ZIP_LISTS suffixes generators)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${stem}_${suffix}.inc)
    add_custom_command(OUTPUT ${output} DEPENDS ${source} VERBATIM
      COMMAND mlir-tblgen -gen-${generator} -dialect=${dialect} ${includes} ${source}
              --write-if-changed -o ${output})
    target_sources(${target} PRIVATE ${output})
  endforeach()
endfunction()

# The kernels of self_check.h. The runtime has no compiler, so they are written as assembly.
find_program(KVX_SPIRV_AS spirv-as REQUIRED)
find_program(KVX_SPIRV_VAL spirv-val REQUIRED)

function(kvx_assemble name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} assemble.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DSPIRV_AS=${KVX_SPIRV_AS} -DSPIRV_VAL=${KVX_SPIRV_VAL}
            -DSOURCE=${source} -DOUTPUT=${output} -P ${CMAKE_CURRENT_SOURCE_DIR}/assemble.cmake)
  set(modules ${modules} ${output} PARENT_SCOPE)
endfunction()

function(kvx_assemble_matrix_check type columns sum2 sum3 capabilities extensions types)
  configure_file(check_matrix.spvasm.in check_matrix_${type}.spvasm @ONLY)
  kvx_assemble(check_matrix_${type} ${CMAKE_CURRENT_BINARY_DIR}/check_matrix_${type}.spvasm)
  set(modules ${modules} PARENT_SCOPE)
endfunction()

set(modules "")
kvx_assemble(check_halves ${CMAKE_CURRENT_SOURCE_DIR}/check_halves.spvasm)
kvx_assemble(check_arithmetic ${CMAKE_CURRENT_SOURCE_DIR}/check_arithmetic.spvasm)
kvx_assemble_matrix_check(f16 8 2 3 "" "" "")
kvx_assemble_matrix_check(bf16 16 4 5
  "OpCapability BFloat16TypeKHR\nOpCapability BFloat16CooperativeMatrixKHR"
  "OpExtension \"SPV_KHR_bfloat16\""
  "%bf16 = OpTypeFloat 16 BFloat16KHR\n%bf16x2 = OpTypeVector %bf16 2")
add_custom_target(kvx_vulkan_checks DEPENDS ${modules})

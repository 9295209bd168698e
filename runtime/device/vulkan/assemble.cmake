# Assembles and validates SOURCE, and writes its words to OUTPUT as a C initializer.
execute_process(COMMAND ${SPIRV_AS} --target-env vulkan1.2 ${SOURCE} -o ${OUTPUT}.spv
  COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${SPIRV_VAL} --target-env vulkan1.2 ${OUTPUT}.spv COMMAND_ERROR_IS_FATAL ANY)
file(READ ${OUTPUT}.spv bytes HEX)
string(REGEX REPLACE "(..)(..)(..)(..)" "0x\\4\\3\\2\\1,\n" words "${bytes}")
file(WRITE ${OUTPUT} "${words}")

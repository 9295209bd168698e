find_package(nlohmann_json REQUIRED)

add_executable(kvx-conformance
  cache_checker.cpp checked_cache.cpp checked_engine.cpp
  cuda_stream.cpp exercise.cpp layer_reader.cpp main.cpp output_error.cpp
  spec.cpp tensor.cpp
  accuracy_test.cpp budgets_test.cpp conversation_test.cpp eviction_test.cpp geometry_test.cpp
  graphs_test.cpp means_test.cpp memory_test.cpp methods_test.cpp numbers_test.cpp paged_test.cpp
  presets_test.cpp random_test.cpp schedules_test.cpp
  rotations_test.cpp serving_test.cpp smoke_test.cpp tensors_test.cpp
  export_test.cpp hints_test.cpp rewind_test.cpp
  isolation_test.cpp layers_test.cpp repeats_test.cpp soak_test.cpp threads_test.cpp
  vulkan_embedding_test.cpp vulkan_engine.cpp vulkan_limits_test.cpp)
target_precompile_headers(kvx-conformance PRIVATE <gmock/gmock.h> <filesystem> <format>)
# Long streams are made up and compared here; the rest is quicker to compile than to optimize.
target_compile_options(kvx-conformance PRIVATE -O1 -ffp-contract=off)
target_include_directories(kvx-conformance SYSTEM PRIVATE ${KVX_CUDA_INCLUDE_DIR} ${KVX_VULKAN_INCLUDE_DIR})
target_link_libraries(kvx-conformance PRIVATE
  kvx kvx_cli kvx_reference kvx_test_support GTest::gmock nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

find_file(KVX_LAVAPIPE_MANIFEST lvp_icd.${CMAKE_SYSTEM_PROCESSOR}.json
  PATH_SUFFIXES share/vulkan/icd.d REQUIRED)

# Adds conformance.NAME, or NAME.0, NAME.1, ... where SHARDS lets ctest spread it over cores.
# ON is emulator, lavapipe, or the id of a GPU that may be absent.
function(kvx_add_conformance name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "FULL" "ON;FILTER;SHARDS" "FLAGS;ENVIRONMENT")
  # Code for one width of lavapipe's vectors must not serve another.
  string(REGEX MATCH "WIDTH=([0-9]+)" width "${arg_ENVIRONMENT}")
  set(shaders ${PROJECT_BINARY_DIR}/test-shaders${CMAKE_MATCH_1})
  if(arg_ON STREQUAL emulator)
    set(device cuda:0)
  elseif(arg_ON STREQUAL lavapipe)
    set(device vulkan:0)
    # Compiling takes most of the time, so lavapipe does not optimize.
    list(APPEND arg_ENVIRONMENT VK_DRIVER_FILES=${KVX_LAVAPIPE_MANIFEST} GALLIVM_PERF=nopt
      MESA_SHADER_CACHE_DIR=${shaders})
  else()
    set(device ${arg_ON} --only-gpu)
  endif()
  list(APPEND arg_ENVIRONMENT KVX_CACHE_DIR=${shaders})
  if(NOT arg_SHARDS)
    set(arg_SHARDS 1)
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    set(test conformance.${name})
    if(last)
      string(APPEND test .${shard})
    endif()
    add_test(NAME ${test} COMMAND kvx-conformance --device ${device} ${arg_FLAGS}
      --gtest_filter=${arg_FILTER} --gtest_fail_if_no_test_selected)
    set_tests_properties(${test} PROPERTIES
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard};${arg_ENVIRONMENT}"
      SKIP_RETURN_CODE 77
      FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)|VUID-")
    if(arg_FULL)
      set_tests_properties(${test} PROPERTIES LABELS full)
    endif()
    kvx_test_with_tools(${test})
    if(arg_ON STREQUAL emulator)
      kvx_test_on_emulator(${test})
    endif()
  endforeach()
endfunction()

# Each case of these compiles kernels of its own.
set(many_kernels Scaling/*:Layout/*:Geometry/*:Method/Rotations*:Policy/Eviction*:Pooled/*)
string(APPEND many_kernels :Wide/*:Latent/*)
kvx_add_conformance(emulator ON emulator SHARDS 2 FILTER -Full*:${many_kernels} FLAGS --seeds 4)
kvx_add_conformance(emulator_shapes ON emulator FULL SHARDS 2 FILTER ${many_kernels}:Seed/*
  FLAGS --first-seed 4 --seeds 4)
kvx_add_conformance(emulator_sm80 ON emulator ENVIRONMENT KVX_EMULATOR_SM=80
  FILTER Smoke.*:Schedules.*:Splits.*:Seed/*:Method/*OneCall* FLAGS --first-seed 10 --seeds 2)
# A driver older than NVRTC refuses its PTX, so the cubin must come first.
kvx_add_conformance(emulator_old_driver ON emulator ENVIRONMENT KVX_EMULATOR_OLD_DRIVER=1
  FILTER Smoke.KeysGroupedAlongTokens)
# No cubin fits, so the PTX serves.
kvx_add_conformance(emulator_newer_gpu ON emulator FILTER Smoke.KeysGroupedAlongTokens
  FLAGS --target sm_80 --poison)
kvx_add_conformance(emulator_full ON emulator FULL SHARDS 2 FILTER Full*:Seed/*
  FLAGS --first-seed 100 --seeds 30)

# Every test whose steps do not choose their own schedules, with each method that decodes pages.
set(methods registers shared wgmma channels)
set(by_method Smoke.*:Pooled/*:Kivi/*:FullOtherShapes/*:SmallScales.*:Bf16Range.*:F16Overflow.*:LargeTokens.*)
string(APPEND by_method :GroupWithNoRange.*:SoftCap.*:SinkLogit.*:Splits.*:Window.*:Tensors.*)
string(APPEND by_method :Chunks.*:SharedCache.*:Wide/*:Latent*:*/Preset.Matches*:Layout/*:Geometry/*:Policy/Eviction*:Seed/*)
foreach(method IN LISTS methods)
  kvx_add_conformance(emulator_${method} ON emulator FULL FILTER ${by_method}
    FLAGS --method ${method} --poison --first-seed 200 --seeds 8)
  kvx_add_conformance(cuda_gpu_${method} ON cuda:0 FULL FILTER ${by_method}
    FLAGS --method ${method} --poison --first-seed 200 --seeds 40)
endforeach()
kvx_add_conformance(vulkan_gpu_registers ON vulkan:0 FULL FILTER ${by_method} FLAGS --method registers)
# lavapipe has no subgroups of 32, so the emulator runs the kernels of Vulkan's subgroup path.
kvx_add_conformance(emulator_plain ON emulator FILTER Smoke.KeysGrouped*:F16/Preset.Matches*/nf4
  FLAGS --method plain --poison)
kvx_add_conformance(emulator_plain_rest ON emulator FULL FILTER ${by_method}
  FLAGS --method plain --poison --first-seed 200 --seeds 8)
# PTX for wgmma serves no later GPU, which must pass over those kernels.
kvx_add_conformance(emulator_past_hopper ON emulator ENVIRONMENT KVX_EMULATOR_SM=100
  FILTER Repeats.GiveTheSameBits FLAGS --target sm_90)

# lavapipe compiles slowly, least so for subgroups of 4.
string(APPEND many_kernels :Policy/*:Soundness/*)
set(narrow LP_NATIVE_VECTOR_WIDTH=128)
set(quick Smoke.*:Splits.*:Window.*:Tensors.*:Turns.*:Kivi/Accuracy*:Each/Serving*:Paged.*)
kvx_add_conformance(lavapipe ON lavapipe FILTER ${quick} ENVIRONMENT ${narrow})
kvx_add_conformance(lavapipe_rest ON lavapipe FULL SHARDS 2
  FILTER -Full*:Vulkan*:${quick}:${many_kernels} FLAGS --seeds 2 ENVIRONMENT ${narrow})
set(validated VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_REPORT_FLAGS=error,warn
  VK_LAYER_VALIDATE_SYNC=1)
set(quick Smoke.KeysGroupedAlongTokens:Smoke.EvictionByEachHead:VulkanEmbedding.*:VulkanValidation.*)
kvx_add_conformance(lavapipe_validated ON lavapipe FILTER ${quick} ENVIRONMENT ${validated})
kvx_add_conformance(lavapipe_validated_rest ON lavapipe FULL
  FILTER Vulkan*:Smoke.*:OneProcess.Threads*:PoolIsFull.*:Repeats.NotWaiting*-${quick}
  ENVIRONMENT ${validated})
set(subgroups 4 8 16)
set(paths packed portable packed)
foreach(subgroup path IN ZIP_LISTS subgroups paths)
  math(EXPR bits "32 * ${subgroup}")
  set(width LP_NATIVE_VECTOR_WIDTH=${bits})
  kvx_add_conformance(lavapipe_subgroup${subgroup}_pairs ON lavapipe FULL
    FILTER FullPairs/* FLAGS --target vulkan-${path} --first-seed ${subgroup}
    ENVIRONMENT ${width} ${validated})
endforeach()
# The tests above take lavapipe's best path, the packed one, with subgroups of 4 and 8.
kvx_add_conformance(lavapipe_subgroup16 ON lavapipe FULL
  FILTER Smoke.KeysGrouped*:Smoke.EvictionByEachHead:VulkanEmbedding.TheNeeds*
  FLAGS --target vulkan-portable ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=512)
set(cooperative --target vulkan-cooperative-8x8x8-8 --method cooperative)
kvx_add_conformance(lavapipe_cooperative ON lavapipe FILTER Smoke.KeysGroupedAlongTokens
  FLAGS ${cooperative} ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=256 ${validated})
kvx_add_conformance(lavapipe_cooperative_rest ON lavapipe FULL
  FILTER Smoke.EvictionByEachHead:SoftCap.*:SinkLogit.*:Window.*:F16/Preset.Matches*/nf4:Seed/*.Spec*
  FLAGS ${cooperative} --seeds 2 ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=256)
kvx_add_conformance(lavapipe_full ON lavapipe FULL SHARDS 2
  FILTER Full*:Seed/*:${many_kernels}-FullPairs/* FLAGS --first-seed 100 --seeds 8
  ENVIRONMENT ${narrow})

kvx_add_conformance(vulkan_gpu_best ON vulkan:0 FILTER FullPairs/*:Vulkan* ENVIRONMENT ${validated})
foreach(path IN ITEMS portable packed subgroup cooperative)
  kvx_add_conformance(vulkan_gpu_${path} ON vulkan:0 FILTER FullPairs/* FLAGS --target vulkan-${path}
    ENVIRONMENT ${validated})
endforeach()
foreach(backend IN ITEMS cuda vulkan)
  kvx_add_conformance(${backend}_gpu ON ${backend}:0 SHARDS 4 FILTER -Full*)
  kvx_add_conformance(${backend}_gpu_full ON ${backend}:0 FULL SHARDS 4 FILTER Full*:Seed/*
    FLAGS --first-seed 100 --seeds 150)
endforeach()

foreach(backend IN ITEMS cuda vulkan)
  kvx_add_conformance(${backend}_gpu_long ON ${backend}:0 FULL SHARDS 4 FILTER Soundness/* FLAGS --long)
endforeach()
kvx_add_conformance(emulator_long ON emulator FULL SHARDS 2 FILTER Soundness/*/kivi:Soundness/*/h2o
  FLAGS --long)

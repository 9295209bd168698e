// A library that only describes itself; stamp_kernels.cpp stands in for its kernels. The build
// makes faulty ones too, and some with a policy, by defining the macros below.
#include <cstddef>
#include <iterator>

#include "abi/kernel_roles.h"

#ifndef NAME
#define NAME "stamps"
#endif
#ifndef VERSION
#define VERSION KVX_ABI_VERSION
#endif
#ifndef QUERY
#define QUERY kvx_library_query
#endif
#ifndef CLASS_OF_LAYER
#define CLASS_OF_LAYER 0, 1, 0
#endif
#ifndef WINDOWED_KV_HEADS
#define WINDOWED_KV_HEADS 2
#endif
#ifndef LIBRARY_BYTES
#define LIBRARY_BYTES sizeof(kvx_abi_library)
#endif
#ifndef LATER_FIELD
#define LATER_FIELD 0
#endif

namespace {

#ifdef WHEN
constexpr const char* kSignals[] = {"key_norm"};
constexpr kvx_abi_policy kPolicy = {.struct_size = sizeof(kvx_abi_policy),
                                    .name = "newest",
                                    .when = WHEN,
                                    .scope = SCOPE,
                                    .reads_attention = WHEN == KVX_ABI_AFTER_PROMPT,
                                    .budget = {.recent_tokens = 60, .pin_first = 4, .slack = 8},
                                    .ledger_words = 2,
                                    .scratch_words = 1,
                                    .signal_count = 1,
                                    .signals = kSignals};
#define POLICY &kPolicy
#else
#define POLICY nullptr
#endif

constexpr kvx_abi_tensor tensor(uint32_t group, uint32_t kind, uint32_t residual) {
  return {.dim = 8,
          .bits = 4,
          .group_tokens = group,
          .residual_kind = kind,
          .residual_tokens = residual,
          .page_bytes = 64};
}

// As a later compiler would write it, with a field that this runtime does not know.
struct LongerClass {
  kvx_abi_layer_class known;
  uint64_t later = LATER_FIELD;
};

constexpr LongerClass kClasses[] = {
    {{.struct_size = sizeof(LongerClass),
      .shape = "full",
      .q_heads = 4,
      .kv_heads = 2,
      .tensors = {tensor(16, KVX_ABI_RESIDUAL_BLOCK, 32), tensor(1, KVX_ABI_RESIDUAL_SLIDING, 20)},
      .page_tokens = 16,
      .page_bytes = 128,
      .scale = 1,
      .similar_shape = "similar"}},
    {{.struct_size = sizeof(LongerClass),
      .shape = "windowed",
      .q_heads = 4,
      .kv_heads = WINDOWED_KV_HEADS,
      .tensors = {tensor(1, KVX_ABI_RESIDUAL_SLIDING, 0), tensor(16, KVX_ABI_RESIDUAL_BLOCK, 64)},
      .page_tokens = 16,
      .page_bytes = 128,
      .window = 40,
      .has_sinks = 1,
      .scale = 1}}};

constexpr kvx_abi_kernel kernel(uint32_t role, uint32_t layerClass, const char* schedule = "",
                                uint32_t queries = 0, const char* target = "host",
                                uint32_t sharedBytes = 0) {
  return {
      .struct_size = sizeof(kvx_abi_kernel),
      .target = target,
      .entry = "",
      .schedule = schedule,
      .content = "hash",
      .role = role,
      .layer_class = layerClass,
      .argument_bytes = static_cast<uint32_t>(kvx::argumentBytesOf(static_cast<kvx::Role>(role))),
      .threads = 32,
      .shared_bytes = sharedBytes,
      .blocks_per_unit = 2,
      .queries = queries,
      .partial_bytes = 64,
      .page_work = 4096,
      .binary = {"", 0}};
}

#define CLASS_KERNELS(index)                                                                 \
  kernel(KVX_ABI_STEP, index, "plain", 2), kernel(KVX_ABI_STEP, index, "other", 2),          \
      kernel(KVX_ABI_STEP, index, "wide", 8), kernel(KVX_ABI_APPEND, index, "append:plain"), \
      kernel(KVX_ABI_APPEND, index, "append:other"), kernel(KVX_ABI_READ, index),            \
      kernel(KVX_ABI_SCORE, index, "", 16), kernel(KVX_ABI_EVICT, index)

constexpr kvx_abi_kernel kKernels[] = {
#ifdef OTHER_TARGET
    kernel(KVX_ABI_STEP, 0, "", 2, OTHER_TARGET, 100), kernel(KVX_ABI_COPY, 0, "", 0, OTHER_TARGET),
#endif
    CLASS_KERNELS(0), CLASS_KERNELS(1), kernel(KVX_ABI_COPY, 0)};

constexpr uint32_t kClassOfLayer[] = {CLASS_OF_LAYER};

constexpr kvx_abi_library kLibrary = {.abi_version = VERSION,
                                      .struct_size = LIBRARY_BYTES,
                                      .name = NAME,
                                      .compiler_version = "0",
                                      .dtype = KVX_ABI_F16,
                                      .layer_count = std::size(kClassOfLayer),
                                      .class_of_layer = kClassOfLayer,
                                      .class_count = std::size(kClasses),
                                      .kernel_count = std::size(kKernels),
                                      .classes = &kClasses[0].known,
                                      .kernels = kKernels,
                                      .policy = POLICY};

}  // namespace

extern "C" const kvx_abi_library* QUERY(uint32_t /*version*/) { return &kLibrary; }

// A library that only describes itself; stamp_kernels.cpp stands in for its kernels. The build
// makes faulty ones too, and some with a policy, by defining the macros below.
#include "abi/library_abi.h"

#ifndef NAME
#define NAME "stamps"
#endif
#ifndef VERSION
#define VERSION KVX_ABI_VERSION
#endif
#ifndef QUERY
#define QUERY kvx_library_query
#endif
#ifndef LAST_CLASS
#define LAST_CLASS 0
#endif

#ifdef WHEN
static const char* const kSignals[] = {"key_norm"};
static const kvx_abi_policy kPolicy = {.name = "newest",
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
#define POLICY NULL
#endif

#define TENSOR(group, kind, residual) \
  {.dim = 8,                          \
   .bits = 4,                         \
   .group_tokens = group,             \
   .residual_kind = kind,             \
   .residual_tokens = residual,       \
   .page_bytes = 64}

static const kvx_abi_layer_class kClasses[] = {
    {.shape = "full",
     .tensors = {TENSOR(16, KVX_ABI_RESIDUAL_BLOCK, 32), TENSOR(1, KVX_ABI_RESIDUAL_SLIDING, 20)},
     .page_tokens = 16,
     .page_bytes = 128,
     .scale = 1},
    {.shape = "windowed",
     .tensors = {TENSOR(1, KVX_ABI_RESIDUAL_SLIDING, 0), TENSOR(16, KVX_ABI_RESIDUAL_BLOCK, 64)},
     .page_tokens = 16,
     .page_bytes = 128,
     .window = 40,
     .has_sinks = 1,
     .scale = 1}};

#define KERNEL(kind, index, name, tile) \
  {.target = "host",                    \
   .entry = "",                         \
   .schedule = name,                    \
   .content = "hash",                   \
   .role = kind,                        \
   .layer_class = index,                \
   .threads = 32,                       \
   .blocks_per_unit = 2,                \
   .queries = tile,                     \
   .partial_bytes = 64,                 \
   .binary = {"", 0}}
#define CLASS_KERNELS(index)                                                                    \
  KERNEL(KVX_ABI_STEP, index, "plain", 2), KERNEL(KVX_ABI_STEP, index, "other", 2),             \
      KERNEL(KVX_ABI_STEP, index, "wide", 8), KERNEL(KVX_ABI_APPEND, index, "append:plain", 0), \
      KERNEL(KVX_ABI_APPEND, index, "append:other", 0), KERNEL(KVX_ABI_READ, index, "", 0),     \
      KERNEL(KVX_ABI_SCORE, index, "", 16), KERNEL(KVX_ABI_EVICT, index, "", 0)

static const kvx_abi_kernel kKernels[] = {
#ifdef OTHER_TARGET
    {OTHER_TARGET, "", "", "", KVX_ABI_STEP, 0, 32, .shared_bytes = 100, 2, 2, .binary = {"", 0}},
    {OTHER_TARGET, "", "", "", KVX_ABI_COPY, 0, 32, .binary = {"", 0}},
#endif
    CLASS_KERNELS(0),
    CLASS_KERNELS(1),
    KERNEL(KVX_ABI_COPY, 0, "", 0)};
static const uint32_t kClassOfLayer[] = {0, 1, LAST_CLASS};

static const kvx_abi_library kLibrary = {.abi_version = VERSION,
                                         .name = NAME,
                                         .compiler_version = "0",
                                         .dtype = KVX_ABI_F16,
                                         .q_heads = 4,
                                         .kv_heads = 2,
                                         .layer_count = 3,
                                         .class_of_layer = kClassOfLayer,
                                         .class_count = 2,
                                         .classes = kClasses,
                                         .kernel_count = sizeof kKernels / sizeof *kKernels,
                                         .kernels = kKernels,
                                         .policy = POLICY};

const kvx_abi_library* QUERY(uint32_t caller_abi_version) {
  (void)caller_abi_version;
  return &kLibrary;
}

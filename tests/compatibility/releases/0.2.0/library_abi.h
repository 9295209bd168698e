// What a generated library tells the runtime about itself. kernel_abi.h has the other half of their
// contract: the records that kernels read and write. Plain C, with no other dependency.
//
// A runtime loads only libraries of its own KVX_ABI_VERSION. Within a version, a struct that starts
// with `struct_size` can gain fields at its end, and an array of them has that stride. A field that
// a library lacks reads as zero, and a runtime refuses a library that sets one that it lacks.
#ifndef KVX_LIBRARY_ABI_H
#define KVX_LIBRARY_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVX_ABI_VERSION 2u

enum { KVX_ABI_KEYS = 0, KVX_ABI_VALUES = 1 };
enum { KVX_ABI_F16 = 0, KVX_ABI_BF16 = 1 };
enum { KVX_ABI_RESIDUAL_BLOCK = 0, KVX_ABI_RESIDUAL_SLIDING = 1 };

typedef struct kvx_abi_tensor {
  uint32_t dim;
  uint32_t bits;
  uint32_t group_tokens;   // that are quantized together
  uint32_t residual_kind;  // no residual is a sliding one of 0 tokens
  uint32_t residual_tokens;
  uint32_t page_bytes;    // this tensor's share of a page: codes, scales and offsets
  uint32_t spare_tokens;  // ring rows for evicted tokens whose other half is already in a page
  uint32_t never_leads;   // kernels rely on it having no more tokens flushed than the other tensor
} kvx_abi_tensor;

// Layers that are alike in everything share one class, and so its kernels.
typedef struct kvx_abi_layer_class {
  size_t struct_size;
  // Names the class's kernels in tuning databases. It does not depend on the schedule, the
  // compiler's version, the counts of layers and KV heads, or the values in kvx_abi_constants.
  const char* shape;
  uint32_t q_heads;
  uint32_t kv_heads;
  kvx_abi_tensor tensors[2];
  // A page holds all that is needed to decode it. So kernels of the same shape and the same
  // version of the page layout can read each other's pages, whatever their library or target.
  uint32_t page_layout_version;
  uint32_t page_tokens;
  uint32_t page_bytes;  // a multiple of 16; pages must be aligned to 16 bytes
  uint32_t window;      // the sliding window; 0: none
  uint32_t has_sinks;
  float scale;
  float softcap;              // 0: none
  uint32_t exact_first;       // the first slots, which keep their 16-bit rows when they are flushed
  const char* similar_shape;  // whose entries serve a kernel that has none of its own; or NULL
  uint32_t is_chunked;        // the window does not slide, but starts at each multiple of its size
  uint32_t is_latent;         // a query has channels for the values, and then those for the keys
} kvx_abi_layer_class;

// A kernel's role, and the struct of kernel_abi.h that holds its arguments.
enum {
  KVX_ABI_STEP = 0,    // kvx_abi_step_args: attend, merge, flush and store
  KVX_ABI_APPEND = 1,  // kvx_abi_step_args: flush and store; q, out, lse and sinks are unused
  KVX_ABI_READ = 2,    // kvx_abi_read_args; any grid
  KVX_ABI_COPY = 3,    // kvx_abi_copy_args; any grid; belongs to no class
  KVX_ABI_SCAN = 4,    // kvx_abi_scan_args; any grid; belongs to no class
  KVX_ABI_SCORE = 5,   // kvx_abi_policy_args; only with a policy that reads attention
  KVX_ABI_EVICT = 6,   // kvx_abi_policy_args; only with a policy
  KVX_ABI_PLAN = 7     // kvx_abi_plan_args; only in a paged library
};

typedef struct kvx_abi_image {
  const void* data;  // NULL if absent; aligned to 16 bytes and followed by a zero byte
  size_t bytes;
} kvx_abi_image;

// Grids and thread blocks have one dimension. On CUDA the arguments are one parameter buffer and
// shared memory is dynamic; on Vulkan they are push constants, and no descriptor is used.
typedef struct kvx_abi_kernel {
  size_t struct_size;
  const char* target;  // "sm_90", "vulkan-packed"
  const char* entry;
  const char* schedule;  // "" for an untuned role; the first of a class's role is its default
  const char* content;   // a hash of the generated code
  uint32_t role;
  uint32_t layer_class;
  uint32_t argument_bytes;  // how much of its role's struct the kernel takes
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t blocks_per_unit;  // the grid of a step or an append is this many per compute unit
  uint32_t queries;        // a query tile: how many (token, query head) pairs one item attends for
  uint32_t partial_bytes;  // scratch for one piece of a query tile
  uint32_t page_work;      // one pass over a page takes as long as reading this many bytes
  uint32_t shares_merge;   // whether a query tile's pieces are merged by many thread blocks
  kvx_abi_image binary;    // a cubin or a SPIR-V module
  kvx_abi_image ptx;
} kvx_abi_kernel;

// When a policy evicts.
enum { KVX_ABI_AFTER_PROMPT = 0, KVX_ABI_ALWAYS = 1 };
// Which heads choose their tokens together.
enum {
  KVX_ABI_EACH_HEAD = 0,
  KVX_ABI_SHARED_BUDGET = 1,  // among a layer's heads
  KVX_ABI_ONE_SET_PER_LAYER = 2,
  KVX_ABI_ONE_SET = 3
};

// A budget as it is asked for. A count of tokens is used if it is not negative, else its ratio.
typedef struct kvx_abi_budget_request {
  double heavy_ratio;
  double recent_ratio;
  int32_t heavy_tokens;
  int32_t recent_tokens;
  uint32_t pin_first;
  uint32_t slack;
  uint32_t min_length;
  float threshold;
} kvx_abi_budget_request;

typedef struct kvx_abi_policy {
  size_t struct_size;
  const char* name;
  uint32_t when;
  uint32_t scope;
  uint32_t simulates;
  uint32_t reads_attention;  // in any form; the library then has KVX_ABI_SCORE
  uint32_t reads_hints;
  uint32_t observed_queries;  // only a prompt's last so many queries are observed; 0: all
  uint32_t every;     // with KVX_ABI_ALWAYS, steps `every`, 2 `every`, ... after a prompt are too
  uint32_t pyramid;   // heavy falls over the layers to 1 / pyramid of its mean; 0: it is uniform
  double sure_share;  // of heavy, that each head keeps whatever the others want
  kvx_abi_budget_request budget;
  // A head stream's ledger is `ledger_words` arrays of a word for each slot: the tokens' positions,
  // the `signal_count` signals that can be read, as f32, and arrays of the kernels' own.
  uint32_t ledger_words;
  uint32_t scratch_words;  // for each slot
  uint32_t signal_count;
  const char* const* signals;
  uint32_t working_words;  // the ledger's last arrays, which hold nothing between launches
  uint32_t has_threshold;
} kvx_abi_policy;

// In `class_of_layer`: the model's layer has no KV cache of its own, like a hybrid's linear layers.
#define KVX_ABI_NO_CLASS 0xffffffffu

typedef struct kvx_abi_library {
  uint32_t abi_version;  // first in every version
  uint32_t struct_size;
  const char* name;
  const char* compiler_version;
  uint32_t dtype;
  uint32_t layer_count;  // of the model, whose layer numbers the C API takes
  const uint32_t* class_of_layer;
  uint32_t class_count;
  uint32_t kernel_count;
  const kvx_abi_layer_class* classes;
  const kvx_abi_kernel* kernels;
  const kvx_abi_policy* policy;  // NULL: none; it holds for every layer
  // Its kernels work on an engine's pool, and STEP, APPEND and READ take paged_abi.h's arguments.
  uint32_t paged;
  uint32_t reserved;
} kvx_abi_library;

// A library's one export. It returns its description whatever the caller's version, so that the
// caller can name both versions. The caller reads only `abi_version` unless that is its own.
#define KVX_ABI_QUERY_NAME "kvx_library_query"
typedef const kvx_abi_library* (*kvx_abi_query)(uint32_t caller_abi_version);

// How many of a head stream's `length` tokens are flushed to pages, if none was evicted.
static inline uint32_t kvx_abi_flushed(const kvx_abi_tensor* tensor, uint32_t length) {
  if (tensor->residual_kind == KVX_ABI_RESIDUAL_BLOCK) {
    return length - length % tensor->residual_tokens;
  }
  const uint32_t beyond = length > tensor->residual_tokens ? length - tensor->residual_tokens : 0;
  return beyond - beyond % tensor->group_tokens;
}

// The rows of a ring: the longest residual, and enough flushed tokens to undo `max_drop`.
static inline uint32_t kvx_abi_ring_tokens(const kvx_abi_tensor* tensor, uint32_t max_drop) {
  const uint32_t longest = tensor->residual_kind == KVX_ABI_RESIDUAL_BLOCK
                               ? tensor->residual_tokens - 1
                               : tensor->residual_tokens + tensor->group_tokens - 1;
  return longest ? longest + tensor->spare_tokens + max_drop : 1;
}

#ifdef __cplusplus
}
#endif

#endif

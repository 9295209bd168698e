// kvx's C API: load a generated library, keep sequences in a paged cache, and attend over them.
//
// Every call that can fail returns a status, changes nothing if it fails, and leaves its message in
// kvx_last_error(). Devices and libraries may be shared among threads; a cache and its sequences
// belong to one thread at a time.
//
// Zero every struct, and set `struct_size` to its sizeof. Later versions add fields only at the
// end, and a field that is zero means what its absence did, so a program keeps working with them.
#ifndef KVX_KVX_H
#define KVX_KVX_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

// Of this header, for a program that uses later additions only where they exist.
#define KVX_VERSION_MAJOR 0
#define KVX_VERSION_MINOR 2

#define KVX_API __attribute__((visibility("default")))
#define KVX_CHECKED __attribute__((warn_unused_result))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kvx_status {
  KVX_OK = 0,
  KVX_INVALID_ARGUMENT = 1,
  KVX_NOT_FOUND = 2,     // no such device or file
  KVX_INCOMPATIBLE = 3,  // a library of another ABI, or with no code for the device
  KVX_OUT_OF_MEMORY = 4,
  KVX_INVALID_STATE = 5,  // calls out of order
  KVX_DEVICE_ERROR = 6,
  KVX_INTERNAL_ERROR = 7
} kvx_status;

typedef struct kvx_device kvx_device;
typedef struct kvx_library kvx_library;
typedef struct kvx_cache kvx_cache;
typedef struct kvx_sequence kvx_sequence;

// Where work is queued: a CUstream on CUDA; for Vulkan see kvx_vulkan.h. NULL is the device's
// default. The caller orders one cache's calls if it spreads them over several streams.
typedef void* kvx_stream;

KVX_API const char* kvx_version(void);
// The message of this thread's last failed call.
KVX_API const char* kvx_last_error(void);

// ---- Libraries ---------------------------------------------------------------------------------

typedef struct kvx_library_info {
  size_t struct_size;
  const char* name;
  const char* targets;  // "sm_90,vulkan-portable"
  const char* warning;  // why the tuning database was not used, or NULL
  DLDataType dtype;
  uint32_t layers;                                 // all of the model's, with a KV cache or without
  uint32_t q_heads, kv_heads, key_dim, value_dim;  // of the first layer that has one
  uint32_t query_dim;                              // likewise
  const char* policy;                              // the eviction policy's name, or NULL
  const char* signals;      // that it keeps and kvx_sequence_read can give: "attention,hint"
  uint32_t append_needs_q;  // the policy reads attention
  uint32_t evicts_always;   // not only after each prompt
  uint32_t paged;           // it is for kvx_paged.h, and not for a kvx_cache
  uint32_t keeps_one_set;   // for all layers, which must therefore take each step in turn
} kvx_library_info;

// How one layer attends. All is zero for a layer with no KV cache of its own.
typedef struct kvx_layer_info {
  size_t struct_size;
  uint32_t sliding_window;  // 0: none
  uint32_t has_sinks;
  float scale;
  float softcap;  // 0: none
  // For keys and for values. Of n tokens with none evicted, n - kept_tokens, rounded down to a
  // multiple of flush_tokens, have left the residual buffer.
  uint32_t kept_tokens[2];
  uint32_t flush_tokens[2];
  uint32_t q_heads, kv_heads, key_dim, value_dim;
  uint32_t chunk;  // a token sees only those of its own chunk of this many; 0: none
  // It is key_dim, except under latent attention. There the values are also the first part of each
  // key, so a query has value_dim channels for them, and then key_dim for the keys.
  uint32_t query_dim;
  uint32_t exact_first;  // the first tokens, which stay in 16 bits
  uint32_t reserved;
} kvx_layer_info;

// `path` is a folder that kvx-gen wrote, or the library in it. `db` is a tuning database; NULL
// means tuning.json beside the library, if there is one.
KVX_API KVX_CHECKED kvx_status kvx_library_load(const char* path, const char* db,
                                                kvx_library** library);
KVX_API KVX_CHECKED kvx_status kvx_library_get_info(const kvx_library* library,
                                                    kvx_library_info* info);
KVX_API KVX_CHECKED kvx_status kvx_library_get_layer_info(const kvx_library* library,
                                                          uint32_t layer, kvx_layer_info* info);
// Caches keep what they need of their library and device, so the order of release is free.
KVX_API void kvx_library_release(kvx_library* library);

// ---- Devices -----------------------------------------------------------------------------------

typedef struct kvx_device_info {
  size_t struct_size;
  const char* id;      // "cuda:0"
  const char* name;    // "NVIDIA H200"
  const char* target;  // the best that it can run: "sm_90", "vulkan-matrix"
  DLDevice tensors;    // what a DLTensor on this device says
  uint32_t is_cpu;
  uint32_t reserved;
} kvx_device_info;

// `id` is "cuda:N" or "vulkan:N".
KVX_API KVX_CHECKED kvx_status kvx_device_open(const char* id, kvx_device** device);
// Opens the first device present that `library` has code for: CUDA, Vulkan GPUs, Vulkan on a CPU.
KVX_API KVX_CHECKED kvx_status kvx_device_open_for(const kvx_library* library, kvx_device** device);
KVX_API KVX_CHECKED kvx_status kvx_device_get_info(const kvx_device* device, kvx_device_info* info);
KVX_API KVX_CHECKED kvx_status kvx_device_wait(kvx_device* device, kvx_stream stream);
KVX_API void kvx_device_release(kvx_device* device);

// Device memory for callers that have none of their own. `*data` is a device address, on Vulkan
// too, and goes in DLTensor::data. Uploads and downloads follow earlier work on `stream`, and wait.
KVX_API KVX_CHECKED kvx_status kvx_device_allocate(kvx_device* device, size_t bytes, void** data);
KVX_API void kvx_device_free(kvx_device* device, void* data);
KVX_API KVX_CHECKED kvx_status kvx_device_upload(kvx_device* device, void* to, const void* from,
                                                 size_t bytes, kvx_stream stream);
KVX_API KVX_CHECKED kvx_status kvx_device_download(kvx_device* device, void* to, const void* from,
                                                   size_t bytes, kvx_stream stream);

// ---- Caches ------------------------------------------------------------------------------------

// The caller's own device memory. `allocate` returns an address aligned to 256 bytes, or NULL.
typedef struct kvx_allocator {
  size_t struct_size;
  void* user;
  void* (*allocate)(void* user, size_t bytes);
  void (*free)(void* user, void* data, size_t bytes);
} kvx_allocator;

#define KVX_NO_DROP UINT32_MAX

typedef struct kvx_cache_options {
  size_t struct_size;
  uint32_t first_layer;
  uint32_t layer_count;  // 0: up to the last
  uint32_t kv_heads;     // 0: the library's; fewer suit tensor parallelism
  uint32_t max_drop;     // 0: 16; KVX_NO_DROP: none
  uint64_t max_bytes;    // the most that pages and rings may take; 0: what the device has
  uint64_t slab_bytes;   // the pool grows by at most this much at a time; 0: chosen by kvx
  const kvx_allocator* allocator;
  const char* schedule;  // one of the library's schedules; NULL: the tuning database decides
  uint32_t blocks;       // the grid of a step; 0: as the schedule says
  uint32_t splits;       // cut every stream into this many pieces (up to 1000); 0: balance
} kvx_cache_options;

// `options` may be NULL.
KVX_API KVX_CHECKED kvx_status kvx_cache_create(kvx_library* library, kvx_device* device,
                                                const kvx_cache_options* options,
                                                kvx_cache** cache);
// Waits for the cache's work, and releases its sequences too.
KVX_API void kvx_cache_release(kvx_cache* cache);
// Waits for the cache's work, releases its sequences and its plan, and frees their memory. Graphs
// that were captured on it serve its later sequences, but must not be replayed before the next
// plan.
KVX_API void kvx_cache_clear(kvx_cache* cache);

KVX_API KVX_CHECKED kvx_status kvx_sequence_create(kvx_cache* cache, kvx_sequence** sequence);
// The child shares its parent's pages until either writes to one. Like a drop, a fork must follow
// the last step that is planned for the sequence. With a policy it waits for `stream`; a policy
// that evicts at every step copies the pages at once, and any other when a later prompt evicts.
KVX_API KVX_CHECKED kvx_status kvx_sequence_fork(kvx_sequence* parent, kvx_stream stream,
                                                 kvx_sequence** child);
// Removes the newest tokens exactly, back to at most `max_drop` below the greatest length reached.
// Refused where a policy may have acted on them.
KVX_API KVX_CHECKED kvx_status kvx_sequence_drop(kvx_sequence* sequence, uint32_t tokens,
                                                 kvx_stream stream);
// Removes any number of the newest tokens, exactly where a drop could. Otherwise the last group
// that is left may be decoded into the residual buffer, and so be quantized once more. A policy's
// evicted tokens stay evicted, and it waits for `stream`. Refused if the shorter sequence needs
// tokens that a sliding window has left.
KVX_API KVX_CHECKED kvx_status kvx_sequence_rewind(kvx_sequence* sequence, uint32_t tokens,
                                                   kvx_stream stream);
// Writes the sequence to host memory as it is packed, and sets `*bytes` to its size. With `data`
// NULL it gives only the size. Like a fork, it follows the last planned step. It waits.
KVX_API KVX_CHECKED kvx_status kvx_sequence_export(kvx_sequence* sequence, void* data,
                                                   size_t capacity, kvx_stream stream,
                                                   size_t* bytes);
// Makes a sequence of what was exported, on any device. The cache must have the same spec, layers,
// KV heads and `max_drop`, or the status is KVX_INCOMPATIBLE. `data` is not needed afterwards.
KVX_API KVX_CHECKED kvx_status kvx_sequence_import(kvx_cache* cache, const void* data, size_t bytes,
                                                   kvx_stream stream, kvx_sequence** sequence);
// Tokens seen, counting those that are planned.
KVX_API uint64_t kvx_sequence_length(const kvx_sequence* sequence);
KVX_API void kvx_sequence_release(kvx_sequence* sequence);

// How many tokens an eviction policy keeps: the first `pin_first`, the last `recent`, and the
// `heavy` of highest priority among the rest. A count of tokens is used if it is not negative;
// otherwise its ratio is, of all the prompt tokens so far. Ratios never cut a prompt of up to 128
// tokens. A ratio beside two counts of 0 is refused.
typedef struct kvx_budget {
  size_t struct_size;
  double heavy_ratio, recent_ratio;
  int64_t heavy_tokens, recent_tokens;
  uint32_t pin_first;
  uint32_t slack;       // how far a stream may outgrow the budget before it is cut back
  uint32_t min_length;  // a stream with fewer live tokens is left alone
  uint32_t reserved;    // 0
  double threshold;  // tokens of lower priority go too; it must be 0 if the spec has no threshold
} kvx_budget;

// The spec's budget, which every new sequence starts with.
KVX_API KVX_CHECKED kvx_status kvx_library_get_budget(const kvx_library* library,
                                                      kvx_budget* budget);
// Takes effect with the next plan. A fork inherits it.
KVX_API KVX_CHECKED kvx_status kvx_sequence_set_budget(kvx_sequence* sequence,
                                                       const kvx_budget* budget);
KVX_API KVX_CHECKED kvx_status kvx_sequence_get_budget(const kvx_sequence* sequence,
                                                       kvx_budget* budget);
// To a policy, a sequence's first step is a prompt, and so is each later plan whose steps have
// several tokens. This call instead makes the next `tokens` tokens one prompt, however they come,
// so that the policy chooses over all of them. A step must end where they do. From then on, other
// steps of up to `max_drop` tokens are drafts and not prompts. Like a fork, the call must follow
// the last step that is planned for the sequence. Without a policy it changes nothing.
KVX_API KVX_CHECKED kvx_status kvx_sequence_set_prompt_length(kvx_sequence* sequence,
                                                              uint32_t tokens);
// The next three calls need a policy. Like a fork, each follows the last planned step.
//
// Replaces the hints of a layer's tokens. `hints` is f32 [tokens seen] or [tokens seen, kv_heads].
KVX_API KVX_CHECKED kvx_status kvx_sequence_set_hints(kvx_sequence* sequence, uint32_t layer,
                                                      const DLTensor* hints, kvx_stream stream);
// Has the policy cut the sequence to its budget now, and not only when that is next due.
KVX_API KVX_CHECKED kvx_status kvx_sequence_evict(kvx_sequence* sequence, kvx_stream stream);
// Replaces the keys of a layer's first tokens, as is needed to give them other positions under
// RoPE. `keys` is like a step's `k`, with at most kvx_layer_info::exact_first rows.
KVX_API KVX_CHECKED kvx_status kvx_sequence_set_first_keys(kvx_sequence* sequence, uint32_t layer,
                                                           const DLTensor* keys, kvx_stream stream);
// Rows that are sure to hold the live tokens of any of the layer's heads, for kvx_sequence_read.
KVX_API KVX_CHECKED kvx_status kvx_sequence_get_rows(const kvx_sequence* sequence, uint32_t layer,
                                                     uint32_t* rows);

typedef struct kvx_plan {
  size_t struct_size;
  size_t count;
  kvx_sequence* const* sequences;
  const uint32_t* tokens;  // for each sequence; 0 is allowed
  uint32_t steps;          // how many such steps follow in each layer; 0: 1
  uint32_t append_only;    // no layer will attend, which makes a long prompt's plan much smaller
} kvx_plan;

// Says which sequences get how many tokens, and reserves their memory. Each of the cache's layers
// then takes `steps` steps or appends. Call it outside graph capture; graphs captured under an
// earlier plan stay valid. Steps that no layer took are cancelled by the next plan, except that
// once a step has been captured, every plan is assumed to run in full.
KVX_API KVX_CHECKED kvx_status kvx_cache_plan(kvx_cache* cache, const kvx_plan* plan,
                                              kvx_stream stream);

// A graph that is captured after this call serves only the plans that give the same `*key`. In
// return it does not pin the cache's schedules, and other plans can still be cancelled. Call it
// after each plan whose steps will be captured or replayed, which are then assumed to run in full.
KVX_API KVX_CHECKED kvx_status kvx_cache_plan_graph(kvx_cache* cache, uint64_t* key);

// Rows hold the sequences' tokens one after another, in the plan's order; further rows are left
// alone. Channels are contiguous, and rows of k and v are aligned to gcd(dim, 8) elements, as are
// those of q if the policy reads attention.
typedef struct kvx_step {
  size_t struct_size;
  uint32_t layer;         // the model's own number
  const DLTensor* q;      // [rows, q_heads, query_dim]
  const DLTensor* k;      // [rows, kv_heads, key_dim]
  const DLTensor* v;      // [rows, kv_heads, value_dim]
  const DLTensor* out;    // [rows, q_heads, value_dim], of the model's type or f32
  const DLTensor* lse;    // optional: f32 [rows, q_heads], the log-sum-exp of the logits
  const DLTensor* sinks;  // f32 [q_heads], for a model with learned sink logits
  const DLTensor* hints;  // optional, for a policy that reads them: f32 [rows] or [rows, kv_heads]
} kvx_step;

// Attends, stores and flushes, in one launch unless there is a policy. Never allocates or waits;
// can be captured in a graph.
KVX_API KVX_CHECKED kvx_status kvx_cache_step(kvx_cache* cache, const kvx_step* step,
                                              kvx_stream stream);
// Attends as the layer's next step will, but stores nothing, and does not count as a step. Where
// several layers share one cache, all name the layer that has it and give that layer's k and v; the
// last of them takes the step, and the others call this.
KVX_API KVX_CHECKED kvx_status kvx_cache_attend(kvx_cache* cache, const kvx_step* step,
                                                kvx_stream stream);
// Stores tokens whose attention the caller computes. Needs only `layer`, `k` and `v`, and if
// the policy reads attention, `q` and any `sinks`.
KVX_API KVX_CHECKED kvx_status kvx_cache_append(kvx_cache* cache, const kvx_step* step,
                                                kvx_stream stream);

// Contiguous device tensors, each optional, with at least kvx_sequence_get_rows rows. Rows past the
// live tokens get zeros and position -1.
typedef struct kvx_read {
  size_t struct_size;
  uint32_t layer;
  const DLTensor* keys;       // f32 [kv_heads, rows, key_dim]
  const DLTensor* values;     // f32 [kv_heads, rows, value_dim]
  const DLTensor* positions;  // i32 [kv_heads, rows]
  const DLTensor* scores;     // f32 [kv_heads, rows]: a signal that the policy keeps
  const char* signal;         // which; NULL: the first of kvx_library_info::signals
} kvx_read;

// Decodes a sequence's live tokens, oldest first, with any rotation undone.
KVX_API KVX_CHECKED kvx_status kvx_sequence_read(kvx_sequence* sequence, const kvx_read* read,
                                                 kvx_stream stream);

typedef enum kvx_tuning {
  KVX_TUNING_DEFAULT = 0,
  KVX_TUNING_NEAREST = 1,
  KVX_TUNING_EXACT = 2,
  KVX_TUNING_FORCED = 3  // by kvx_cache_options::schedule
} kvx_tuning;

typedef struct kvx_stats {
  size_t struct_size;
  uint64_t sequences;
  uint64_t pages;           // in use; a shared page counts once
  uint64_t page_bytes;      // of those pages
  uint64_t ring_bytes;      // rings and stream headers in use
  uint64_t ledger_bytes;    // what a policy knows of each token
  uint64_t scratch_bytes;   // a policy's scratch, and the latest plan's work lists and partial sums
  uint64_t reserved_bytes;  // all device memory held, which includes the above
  // Whose kernels the cache runs, such as "sm_90" or "vulkan-packed", and why no better one's.
  const char* target;
  const char* target_reason;
  // The rest describes `layer` under the latest plan. Strings last until the next plan.
  uint64_t step_bytes;  // codes, scales and residual that its steps must read, on average
  kvx_tuning tuning;
  const char* schedule;
  const char* schedule_reason;
  // As `tuning` and `schedule`, for the kernels that store and score a prompt.
  kvx_tuning append_tuning;
  kvx_tuning score_tuning;
  const char* append_schedule;
  const char* score_schedule;  // "" without a policy that reads attention
} kvx_stats;

KVX_API KVX_CHECKED kvx_status kvx_cache_get_stats(kvx_cache* cache, uint32_t layer,
                                                   kvx_stats* stats);

#ifdef __cplusplus
}
#endif

#endif

// kvx's kernels on an engine's own pool of blocks; see docs/paged.md. The engine owns every byte,
// tokens are found by their positions, and kvx keeps nothing between calls.
//
// These calls need a library from `kvx-gen --paged`. Statuses and structs follow the rules of
// kvx.h. Plan, write, attend and read only launch kernels: they never allocate device memory, wait,
// or read a length on the host, so all can be captured in a graph.
#ifndef KVX_KVX_PAGED_H
#define KVX_KVX_PAGED_H

#include <kvx/kvx.h>

#ifdef __cplusplus
extern "C" {
#endif

// The loaded kernels for one class of layers. It never changes, and may be shared among threads.
typedef struct kvx_paged kvx_paged;

// What one KV head of a layer needs of the pool.
typedef struct kvx_paged_layout {
  size_t struct_size;
  uint32_t layer_class;  // layers of one class can share a kvx_paged, and each step's plan
  // A block holds any whole number of units, and can be shared once all its tokens are final.
  uint32_t unit_tokens;
  uint32_t unit_bytes;  // a multiple of unit_tokens
  // The newest tokens stay in 16 bits, in a tail. It needs so many rows, and `max_draft` more.
  uint32_t tail_tokens;  // 0: there is no tail
  uint32_t tail_row_bytes;
  // If 0, a request that starts from another's full blocks needs nothing else. If 1, it also needs
  // the tail's last `tail_tokens` rows before that point.
  uint32_t tail_slides;
} kvx_paged_layout;

KVX_API KVX_CHECKED kvx_status kvx_paged_get_layout(const kvx_library* library, uint32_t layer,
                                                    kvx_paged_layout* layout);

typedef struct kvx_paged_options {
  size_t struct_size;
  uint32_t layer;         // any of the class
  uint32_t kv_heads;      // 0: the library's
  uint32_t max_requests;  // in a batch
  uint32_t max_rows;      // the tokens of all a batch's steps
  uint32_t max_draft;     // how far a request may go back below the greatest length it reached
  uint32_t blocks;        // the grid of a step; 0: as the schedule says
  // If 1, a request whose newest token lies in block 0 stores nothing, as a warm-up run may need.
  uint32_t has_null_block;
  uint32_t reserved;
  const char* schedule;  // one of the library's for the step; NULL: kvx chooses for each batch
} kvx_paged_options;

KVX_API KVX_CHECKED kvx_status kvx_paged_create(kvx_library* library, kvx_device* device,
                                                const kvx_paged_options* options,
                                                kvx_paged** paged);
// The device must have finished its work.
KVX_API void kvx_paged_release(kvx_paged* paged);
KVX_API size_t kvx_paged_workspace_bytes(const kvx_paged* paged);

// Request i has rows query_start[i] to query_start[i + 1] of the step's tensors, which may be none.
// They are the last of its seq_lens[i] tokens. A request whose rows contradict that is left out.
typedef struct kvx_paged_batch {
  size_t struct_size;
  const DLTensor* query_start;  // i32 [requests + 1], on the device
  const DLTensor* seq_lens;     // i32 [requests], on the device
  const DLTensor* workspace;    // u8 [kvx_paged_workspace_bytes], with any contents
  uint32_t rows;                // query_start's last entry, or more
  // These two only choose among kernels, so they may be estimates.
  uint32_t longest_step;  // 0: 1
  uint32_t context;       // a request's usual length; 0: a few thousand tokens
  uint32_t reserved;
} kvx_paged_batch;

// Which kernels a plan is for. It is valid until the workspace's next plan.
typedef struct kvx_paged_work {
  size_t struct_size;
  const char* schedule;       // of decode steps and drafts, or of all steps
  const char* long_schedule;  // of longer steps; NULL unless they have a launch of their own
  kvx_tuning tuning;          // of `schedule`
  uint32_t reserved;
  uint64_t internal[4];
} kvx_paged_work;

// Divides a step's work among thread blocks, once for all the layers of the class. A graph that
// holds the writes and the attention must hold their plan too.
KVX_API KVX_CHECKED kvx_status kvx_paged_plan(const kvx_paged* paged, const kvx_paged_batch* batch,
                                              kvx_stream stream, kvx_paged_work* work);

// One layer's memory. Blocks and heads may have any strides that are multiples of 16 bytes, below
// 2 GiB. A block need not be cleared. Both tables must cover the step's tokens and the
// `tail_tokens` before them, and block_table also every token that the step sees. Other entries may
// be anything.
typedef struct kvx_paged_pool {
  size_t struct_size;
  // Position p lies in block block_table[request][p / (units * unit_tokens)].
  const DLTensor* blocks;       // u8 [blocks, kv_heads, units * unit_bytes]
  const DLTensor* block_table;  // i32 [requests, width]
  // Position p lies in row p % rows of block tail_table[request][p / rows % width]. So a width of 1
  // gives each request a ring. Both are NULL if the layout has no tail.
  const DLTensor* tail;        // u8 [blocks, kv_heads, rows * tail_row_bytes]
  const DLTensor* tail_table;  // i32 [requests, width]
} kvx_paged_pool;

// A layer's step is these two calls, with the same arguments. The first quantizes and stores, and
// needs only `layer`, `k` and `v`. The second attends, and finishes storing a long step's tail.
KVX_API KVX_CHECKED kvx_status kvx_paged_write(const kvx_paged* paged, const kvx_paged_work* work,
                                               const kvx_paged_pool* pool, const kvx_step* step,
                                               kvx_stream stream);
KVX_API KVX_CHECKED kvx_status kvx_paged_attend(const kvx_paged* paged, const kvx_paged_work* work,
                                                const kvx_paged_pool* pool, const kvx_step* step,
                                                kvx_stream stream);
// Where several layers read one layer's pool, each gives that layer's number, `k` and `v`. The
// first writes, and all but the last attend through this call, which leaves the tail as it is.
KVX_API KVX_CHECKED kvx_status kvx_paged_attend_only(const kvx_paged* paged,
                                                     const kvx_paged_work* work,
                                                     const kvx_paged_pool* pool,
                                                     const kvx_step* step, kvx_stream stream);

// Contiguous device tensors, each optional. Row r gets position first + r, or zeros past `length`.
typedef struct kvx_paged_range {
  size_t struct_size;
  uint32_t request;  // its row in the tables
  uint32_t length;   // the tokens that it has stored
  uint32_t first;
  uint32_t reserved;
  const DLTensor* keys;    // f32 [kv_heads, rows, key_dim]
  const DLTensor* values;  // f32 [kv_heads, rows, value_dim]
} kvx_paged_range;

// Decodes a request's tokens as its next step would see them, with any rotation undone.
KVX_API KVX_CHECKED kvx_status kvx_paged_read(const kvx_paged* paged, const kvx_paged_pool* pool,
                                              const kvx_paged_range* range, kvx_stream stream);

#ifdef __cplusplus
}
#endif

#endif

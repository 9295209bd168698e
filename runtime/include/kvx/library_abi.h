// The contract between a generated library and the runtime: what the library describes, and the
// records that its kernels read and write. Plain C, with no other dependency.
//
// A stream is one KV head of one layer of one sequence. Its tokens occupy slots 0, 1, ...; slot s
// lies in page s / page_tokens once flushed, and in row s % ring_tokens of a 16-bit ring before.
// Addresses are 64-bit device addresses.
#ifndef KVX_LIBRARY_ABI_H
#define KVX_LIBRARY_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVX_ABI_VERSION 1u

// ---- What a library describes ------------------------------------------------------------------

enum { KVX_ABI_KEYS = 0, KVX_ABI_VALUES = 1 };
enum { KVX_ABI_F16 = 0, KVX_ABI_BF16 = 1 };
enum { KVX_ABI_RESIDUAL_BLOCK = 0, KVX_ABI_RESIDUAL_SLIDING = 1 };

typedef struct kvx_abi_tensor {
  uint32_t dim;
  uint32_t bits;
  uint32_t group_tokens;
  uint32_t residual_kind;  // no residual is a sliding one of 0 tokens
  uint32_t residual_tokens;
  uint32_t page_bytes;  // this tensor's share of a page: codes, scales and offsets
} kvx_abi_tensor;

// Layers that are alike in everything share one class, and so its kernels.
typedef struct kvx_abi_layer_class {
  // Names the class's kernels whatever the schedule, the compiler's version, the counts of layers
  // and KV heads, and the values below that are run-time arguments.
  const char* shape;
  kvx_abi_tensor tensors[2];
  uint32_t page_tokens;
  uint32_t page_bytes;  // a multiple of 16; pages must be aligned to 16 bytes
  uint32_t window;      // 0: none
  uint32_t has_sinks;
  float scale;
  float softcap;  // 0: none
} kvx_abi_layer_class;

enum {
  KVX_ABI_STEP = 0,    // kvx_abi_step_args: attend, merge, flush and store
  KVX_ABI_APPEND = 1,  // kvx_abi_step_args: flush and store; q, out, lse and sinks are unused
  KVX_ABI_READ = 2,    // kvx_abi_read_args; any grid
  KVX_ABI_COPY = 3,    // kvx_abi_copy_args; any grid; belongs to no class
  KVX_ABI_SCAN = 4     // kvx_abi_scan_args; any grid; belongs to no class
};

typedef struct kvx_abi_image {
  const void* data;  // NULL if absent; aligned to 16 bytes and followed by a zero byte
  size_t bytes;
} kvx_abi_image;

// Grids and blocks have one dimension. On CUDA the arguments are one parameter buffer and shared
// memory is dynamic; on Vulkan they are push constants, and no descriptor is used.
typedef struct kvx_abi_kernel {
  const char* target;  // "sm_90", "vulkan"
  const char* entry;
  const char* schedule;  // "" except for KVX_ABI_STEP; a class's first schedule is its default
  const char* content;   // a hash of the generated code
  uint32_t role;
  uint32_t layer_class;
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t blocks_per_unit;  // the grid of a step or an append is this many per compute unit
  uint32_t queries;          // a query tile: how many (token, query head) pairs one item attends for
  uint32_t partial_bytes;    // scratch for one piece of a query tile
  kvx_abi_image binary;      // a cubin or a SPIR-V module
  kvx_abi_image ptx;
} kvx_abi_kernel;

typedef struct kvx_abi_library {
  uint32_t abi_version;
  const char* name;
  const char* compiler_version;
  uint32_t dtype;
  uint32_t q_heads;
  uint32_t kv_heads;
  uint32_t layer_count;
  const uint32_t* class_of_layer;
  uint32_t class_count;
  const kvx_abi_layer_class* classes;
  uint32_t kernel_count;
  const kvx_abi_kernel* kernels;
} kvx_abi_library;

// A library's one export. It returns its description whatever the caller's version; the caller
// reads no further than `abi_version` unless it knows that version.
#define KVX_ABI_QUERY_NAME "kvx_library_query"
typedef const kvx_abi_library* (*kvx_abi_query)(uint32_t caller_abi_version);

// How many of a stream's `length` tokens are flushed, if none was evicted.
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
  return longest ? longest + max_drop : 1;
}

// ---- What kernels read and write ---------------------------------------------------------------

// A stream's record is this header, its key ring and its value ring. A ring is `ring_tokens` rows
// of `dim` 16-bit numbers, padded to KVX_ABI_RING_ALIGNMENT. A zeroed header is an empty stream.
#define KVX_ABI_RING_ALIGNMENT 128u
typedef struct kvx_abi_stream {
  uint32_t length;      // slots in use
  uint32_t flushed[2];  // slots whose keys, and whose values, are in pages
  uint32_t position;    // tokens seen
  uint32_t epoch;       // steps taken
  uint32_t arrivals;    // items that have finished this step; zero between launches
  uint32_t retired_pages;
  uint32_t unused;
  float largest_scale[2][2];  // [epoch % 2][tensor]: a step reads one row and raises the other
  uint32_t reserved[20];
} kvx_abi_stream;

// Host-visible, one per stream, written as one 8-byte store: the stream will never again read its
// first `pages` pages. `owner` repeats the item's, so that a late write is told from a new owner's.
typedef struct kvx_abi_retired {
  uint32_t pages;
  uint32_t owner;
} kvx_abi_retired;

enum { KVX_ABI_ITEM_ATTEND = 1, KVX_ABI_ITEM_FLUSH = 2 };
#define KVX_ABI_TO_THE_END 0xffffffffu

// One block's piece of work on one stream. Block b starts at item b and follows `next`. One list
// serves every layer of a class, for every step that was planned: `layer` counts within the class.
//
// A step's queries are numbered token * (q_heads / kv_heads) + head, and cut into query tiles. A
// tile's pages are cut into pieces, each an ATTEND item; the last piece ends at KVX_ABI_TO_THE_END
// and also takes the rings and the step's own tokens. The device clips every range to what exists,
// so ranges only affect the balance. The piece that finishes last merges them in order.
//
// The flush is cut into `flush_parts` FLUSH items; an item may be both. A step of a few tokens
// should have one part, on a last piece. Of the stream's `finishers` (its query tiles, and its
// items that only flush), the last to finish stores the step in the rings and advances the header.
typedef struct kvx_abi_item {
  uint64_t next;      // the block's next item, or 0
  uint64_t stream;    // layer l's record lies l records further
  uint64_t table;     // page p of layer l is at entry l * (table_mask + 1) + (p & table_mask)
  uint64_t retired;   // a kvx_abi_retired per layer; used only with a window
  uint64_t partials;  // pieces * partial_bytes of scratch, aligned to 16; unused with one piece
  uint64_t counter;   // 4 bytes per query tile, zero between launches; unused with one piece
  uint32_t work;      // KVX_ABI_ITEM_* bits; 0 for an idle block
  uint32_t kv_head;
  uint32_t first_row;  // where the sequence's tokens start in the step's tensors
  uint32_t tokens;     // at least 1
  uint32_t first_query;
  uint32_t page_begin;
  uint32_t page_end;
  uint32_t piece;
  uint32_t pieces;
  uint32_t flush_part;
  uint32_t flush_parts;
  uint32_t finishers;
  // Every entry can be read. A flush skips a page whose entry is 0, which suits pages that a window
  // has already left.
  uint32_t table_mask;
  uint32_t planned_length;  // the length that pages are reserved for
  uint32_t owner;
  uint32_t reserved[5];
} kvx_abi_item;

// A stream whose step would pass `planned_length`, or the tensors' `rows`, is left as it was, and
// the word at `faults` is set to one of these.
enum { KVX_ABI_FAULT_UNPLANNED_STEP = 1, KVX_ABI_FAULT_TOO_FEW_ROWS = 2 };

// The `window` of a launch whose class has none, so that one kernel can serve both kinds of layer.
#define KVX_ABI_NO_WINDOW 0x7fffffffu

// Strides count elements, as {token, head}; channels are contiguous. Rows of k and v are aligned
// to gcd(dim, 8) elements.
typedef struct kvx_abi_step_args {
  uint64_t items;
  uint64_t faults;  // host-visible
  uint64_t q;
  uint64_t k;
  uint64_t v;
  uint64_t out;
  uint64_t lse;    // f32 [rows, q_heads] in natural log units, or 0
  uint64_t sinks;  // f32 [q_heads], if the class has sinks
  uint32_t q_strides[2];
  uint32_t k_strides[2];
  uint32_t v_strides[2];
  uint32_t out_strides[2];
  uint32_t lse_stride;
  uint32_t rows;
  uint32_t layer;
  uint32_t max_drop;
  uint32_t out_is_f32;
  uint32_t window;
  float scale;
  float softcap;
} kvx_abi_step_args;

// Decodes one stream's live tokens, oldest first. Rows past them get zeros and position -1.
typedef struct kvx_abi_read_args {
  uint64_t stream;     // of the layer to read
  uint64_t table;      // of the layer to read
  uint64_t keys;       // f32 [rows, dim], contiguous, or 0
  uint64_t values;     // the same
  uint64_t positions;  // i32 [rows], or 0
  uint32_t rows;
  uint32_t table_mask;
  uint32_t max_drop;
  uint32_t window;  // with a window, the live tokens are the newest `window`
} kvx_abi_read_args;

// One block runs one command, and commands of one launch run in any order. Addresses and sizes are
// multiples of 4; either side may be host-visible.
typedef struct kvx_abi_copy {
  uint64_t to;
  uint64_t from;  // 0: write zeros
  uint32_t bytes;
  uint32_t reserved[3];
} kvx_abi_copy;

typedef struct kvx_abi_copy_args {
  uint64_t commands;  // aligned to 16
  uint32_t count;
  uint32_t unused;
} kvx_abi_copy_args;

// Only reads: the yardstick for a step's speed.
typedef struct kvx_abi_scan_args {
  uint64_t from;
  uint64_t sink;  // 4 bytes, which keep the loads alive
  uint32_t vectors;  // of 16 bytes
  uint32_t unused;
} kvx_abi_scan_args;

#ifdef __cplusplus
}
#endif

#endif

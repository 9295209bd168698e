// The contract between a generated library and the runtime: what the library describes, and the
// records that its kernels read and write. Plain C, with no other dependency.
//
// A stream is one KV head of one layer of one sequence. Its tokens occupy slots 0, 1, ...; slot s
// lies in page s / page_tokens once flushed, and before that in a 16-bit ring, in row
// (s + removed_slots) % ring_tokens.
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
  uint32_t page_bytes;    // this tensor's share of a page: codes, scales and offsets
  uint32_t spare_tokens;  // ring rows for evicted tokens whose other half is already in a page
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
  KVX_ABI_SCAN = 4,    // kvx_abi_scan_args; any grid; belongs to no class
  KVX_ABI_SCORE = 5,   // kvx_abi_policy_args; only with a policy that reads attention
  KVX_ABI_EVICT = 6    // kvx_abi_policy_args; only with a policy
};

typedef struct kvx_abi_image {
  const void* data;  // NULL if absent; aligned to 16 bytes and followed by a zero byte
  size_t bytes;
} kvx_abi_image;

// Grids and blocks have one dimension. On CUDA the arguments are one parameter buffer and shared
// memory is dynamic; on Vulkan they are push constants, and no descriptor is used.
typedef struct kvx_abi_kernel {
  const char* target;  // "sm_90", "vulkan-packed"
  const char* entry;
  const char* schedule;  // "" for an untuned role; the first of a class's role is its default
  const char* content;   // a hash of the generated code
  uint32_t role;
  uint32_t layer_class;
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t blocks_per_unit;  // the grid of a step or an append is this many per compute unit
  uint32_t queries;        // a query tile: how many (token, query head) pairs one item attends for
  uint32_t partial_bytes;  // scratch for one piece of a query tile
  kvx_abi_image binary;    // a cubin or a SPIR-V module
  kvx_abi_image ptx;
} kvx_abi_kernel;

enum { KVX_ABI_AFTER_PROMPT = 0, KVX_ABI_ALWAYS = 1 };
enum {
  KVX_ABI_EACH_STREAM = 0,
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
} kvx_abi_budget_request;

typedef struct kvx_abi_policy {
  const char* name;
  uint32_t when;
  uint32_t scope;
  uint32_t simulates;
  uint32_t reads_attention;  // in any form; the library then has KVX_ABI_SCORE
  uint32_t reads_hints;
  uint32_t window;    // only a prompt's last so many queries are observed; 0: all
  uint32_t every;     // with KVX_ABI_ALWAYS, steps `every`, 2 `every`, ... after a prompt are too
  uint32_t pyramid;   // heavy falls over the layers to 1 / pyramid of its mean; 0: it is uniform
  double sure_share;  // of heavy, that each head keeps whatever the others want
  kvx_abi_budget_request budget;
  // A stream's ledger is `ledger_words` arrays of a word for each slot: the tokens' positions, the
  // `signal_count` signals that can be read, as f32, and arrays of the kernels' own.
  uint32_t ledger_words;
  uint32_t scratch_words;  // for each slot
  uint32_t signal_count;
  const char* const* signals;
} kvx_abi_policy;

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
  const kvx_abi_policy* policy;  // NULL: none; it holds for every layer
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
  return longest ? longest + tensor->spare_tokens + max_drop : 1;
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
  // The rest is used only with a policy.
  uint32_t holes;            // slots whose tokens were evicted
  uint32_t removed_slots;    // with the pages that were taken out
  uint32_t pending;          // the step's tokens that survive, between KVX_ABI_EVICT and the append
  uint32_t seen;             // `position`, counting the step
  uint32_t next_flushed[2];  // what that append flushes up to
  uint32_t settled[2];       // `flushed` after the last eviction, which no drop goes behind
  uint32_t held_pages;       // in the table, the unused ones included
  uint32_t taken_pages;      // from the supply, ever
  uint32_t later_steps;      // taken since the latest prompt
  uint32_t reserved[9];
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
  // With a policy only the device knows how many full pages there are. It stretches the range by
  // their number over this one.
  uint32_t expected_pages;
  uint64_t ledger;  // a kvx_abi_ledger; used only with a policy
  uint32_t reserved[2];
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
  uint32_t window;  // with a window, the live tokens are among the newest `window`
  // With a policy: the layer's arrays of positions and of one signal, and where the signal goes.
  uint64_t ledger_positions;
  uint64_t ledger_signal;
  uint64_t scores;  // f32 [rows], or 0
} kvx_abi_read_args;

// ---- Eviction ----------------------------------------------------------------------------------
//
// With a policy a step is several launches, of which each finds out on the device whether it has
// anything to do:
//
//   step:   STEP, whose items only attend      append: SCORE (NORMALIZE)
//           SCORE (OBSERVE)                            SCORE (OBSERVE)
//   both:   EVICT (RECORD, SELECT, TIDY), APPEND
//
// The three phases of EVICT are one launch for KVX_ABI_EACH_STREAM, and otherwise three. For
// KVX_ABI_ONE_SET they are RECORD | TIDY before each layer's APPEND; the cache's last layer then
// adds SELECT, and TIDY for all the layers of every class. TIDY frees what a window has left, so
// where all layers will choose together after a later prompt, it runs alone and is given no window.
enum {
  KVX_ABI_NORMALIZE = 1,  // the log-sum-exp of the observed queries, in tiles of `queries`
  KVX_ABI_OBSERVE = 2,    // their attention to each slot, the step's too, in tiles of `queries`
  KVX_ABI_RECORD = 4,     // enters the step in the ledger
  KVX_ABI_SELECT = 8,     // marks the evicted; for several streams, by the item of KV head 0
  KVX_ABI_TIDY = 16,      // takes the supply, closes holes, and returns pages
  KVX_ABI_DROP = 32       // removes `drop` tokens, none of which the policy has acted on
};

// Of one layer of one sequence. A stream with more than total + slack live tokens, and at least
// min_length, is cut to `total`. A shared budget is that many times the heads.
typedef struct kvx_abi_budget {
  uint32_t total;
  uint32_t pin_first;
  uint32_t recent;
  uint32_t slack;
  uint32_t min_length;
  uint32_t sure;   // heavy tokens that a head keeps under a shared budget
  uint32_t votes;  // that each query head casts
  uint32_t unused;
} kvx_abi_budget;

// A page that its stream no longer holds. Host-visible and zero until written; it is whole once
// no field is zero.
typedef struct kvx_abi_returned {
  uint64_t page;
  uint32_t tag;
  uint32_t layer;  // counted from 1
} kvx_abi_returned;

// One of the streams that choose together. For KVX_ABI_ONE_SET each layer's is listed; otherwise
// the class's first layer's, from which the kernel finds the others'.
typedef struct kvx_abi_peer {
  uint64_t stream;
  uint64_t arrays;
  uint64_t scratch;
  uint32_t capacity;
  uint32_t unused;
} kvx_abi_peer;

// Where a policy keeps what it knows of one KV head of one sequence, in every layer of a class.
//
// The device owns the item's table: TIDY appends the supply's new pages to it, moves its entries,
// and returns all but the ceil((slots + covered - seen) / page_tokens) + 1 that it may need, where
// `slots` counts those pending. The host supplies enough for that many, and table room for all.
// A step that evicts and frees may rewrite pages, so they must not be shared then.
typedef struct kvx_abi_ledger {
  uint64_t arrays;    // array a of layer l starts (l * ledger_words + a) * capacity words further
  uint64_t scratch;   // scratch_words * capacity words, which serve one layer's step at a time
  uint64_t budgets;   // a kvx_abi_budget for each layer
  uint64_t supply;    // page e of layer l is at entry l * (supply_mask + 1) + (e & supply_mask)
  uint64_t returned;  // a ring of kvx_abi_returned with room for every page held; it can be shared
  uint64_t returned_count;  // 4 bytes of device memory, which count its entries
  uint64_t peers;           // unused for KVX_ABI_EACH_STREAM
  uint32_t capacity;        // a multiple of 32; at least the slots plus a step's tokens
  uint32_t prompt_tokens;   // the position where the latest prompt ends, which no step straddles
  uint32_t supplied;        // pages ever, to each layer
  uint32_t supply_mask;
  uint32_t covered;  // the position that the supply reaches to
  uint32_t returned_mask;
  uint32_t tag;  // not zero
  uint32_t peer_count;
  uint32_t prompt_start;  // where that prompt starts; a policy with a `window` observes afresh
  uint32_t reserved[9];
} kvx_abi_ledger;

// Items are as a step's, with any nonzero `work`, and `planned_length` counts tokens seen. EVICT
// takes one for each stream. SCORE's item takes its stream's tiles piece, piece + pieces, ...
typedef struct kvx_abi_policy_args {
  uint64_t items;
  uint64_t faults;
  uint64_t q;
  uint64_t k;
  uint64_t v;
  uint64_t sinks;
  uint64_t hints;  // f32 [rows], or 0
  uint32_t q_strides[2];
  uint32_t k_strides[2];
  uint32_t v_strides[2];
  uint32_t rows;
  uint32_t layer;
  uint32_t layers;  // from `layer` on; more than 1 only for TIDY alone and for DROP
  uint32_t max_drop;
  uint32_t window;
  float scale;
  float softcap;
  uint32_t phases;
  uint32_t attended;  // STEP ran; of one token after the prompt, it leaves OBSERVE nothing to do
  uint32_t drop;
} kvx_abi_policy_args;

// ---- Memory ------------------------------------------------------------------------------------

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
  uint64_t sink;     // 4 bytes, which keep the loads alive
  uint32_t vectors;  // of 16 bytes
  uint32_t unused;
} kvx_abi_scan_args;

#ifdef __cplusplus
}
#endif

#endif

// The arguments of a library's kernels, and the records that they read and write. This is part of
// library_abi.h's version. Addresses are 64-bit device addresses, and reserved words are zero.
//
// A head stream is one KV head of one layer of one sequence. Its tokens occupy slots 0, 1, ...
// Once flushed, slot s lies in page s / page_tokens. Before that it lies in 16 bits in a ring, the
// residual buffer, in row (s + removed_slots) % ring_tokens.
#pragma once

#include <cstdint>

#include "abi/library_abi.h"

// ---- Steps -------------------------------------------------------------------------------------

// A head stream's record is this header, its key ring and its value ring. A ring is `ring_tokens`
// rows of `dim` 16-bit numbers, padded to KVX_ABI_RING_ALIGNMENT. Each ring has `exact_first` more
// rows after its own, for the first slots once they are flushed. A zeroed header holds no token.
#define KVX_ABI_RING_ALIGNMENT 128u
struct kvx_abi_header {
  uint32_t length;      // slots in use
  uint32_t flushed[2];  // slots whose keys, and whose values, are in pages
  uint32_t position;    // tokens seen
  uint32_t arrivals;    // items that have finished this step; zero between launches
  uint32_t retired_pages;
  // The rest is used only with a policy.
  uint32_t holes;            // slots whose tokens were evicted
  uint32_t removed_slots;    // slots of the pages that were taken out
  uint32_t pending;          // the step's tokens that survive, between KVX_ABI_EVICT and the append
  uint32_t seen;             // `position`, counting the step
  uint32_t next_flushed[2];  // what that append flushes up to
  uint32_t settled[2];       // `flushed` after the last eviction, which no drop goes behind
  uint32_t held_pages;       // in the table, the unused ones included
  uint32_t taken_pages;      // from the supply, ever
  uint32_t later_steps;      // taken since the latest prompt
  uint32_t reserved[15];
};

// Says that a head stream will never again read its first `pages` pages. It is host-visible, and
// written as one 8-byte store. `owner` repeats the item's, which tells a late write for a released
// sequence from one for the memory's new owner.
struct kvx_abi_retired {
  uint32_t pages;
  uint32_t owner;
};

enum { KVX_ABI_ITEM_ATTEND = 1, KVX_ABI_ITEM_FLUSH = 2 };
#define KVX_ABI_TO_THE_END 0xffffffffu
#define KVX_ABI_MOST_PIECES 1000u

// A work item is one thread block's task on one head stream. Thread block b starts at item b and
// follows `next`. One list serves every layer of a class, for every step that was planned: a
// launch's `layer` counts within the class.
//
// A step's queries are numbered token * (q_heads / kv_heads) + head, and cut into query tiles. A
// tile's pages are cut into pieces, the splits of split-K attention, each an ATTEND item; the last
// piece ends at KVX_ABI_TO_THE_END and also takes the rings and the step's own tokens. The device
// clips every range to what exists, so ranges only affect the balance. The pieces are merged in a
// fixed order.
//
// The flush is cut into `flush_parts` FLUSH items; an item may be both. A step of a few tokens
// should have one part, on a last piece. A head stream's `finishers` are its query tiles and its
// items that only flush. The last of them stores the step in the rings and advances the header.
struct kvx_abi_item {
  uint64_t next;      // the thread block's next item, or 0
  uint64_t record;    // layer l's lies l * record_bytes further
  uint64_t table;     // page p of layer l is at entry l * (table_mask + 1) + (p & table_mask)
  uint64_t retired;   // a kvx_abi_retired per layer; used only with a sliding window
  uint64_t partials;  // pieces * partial_bytes of scratch, aligned to 16; unused with one piece
  uint64_t counter;   // 8 bytes per query tile, zero between launches; unused with one piece
  uint32_t work;      // KVX_ABI_ITEM_* bits; 0 for an idle thread block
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
  // Every entry can be read. A flush skips a page whose entry is 0, which suits pages that a
  // sliding window has already left.
  uint32_t table_mask;
  uint32_t planned_length;  // the length that pages are reserved for
  uint32_t owner;
  // With a policy only the device knows how many full pages there are. It stretches the range of
  // pages by their number over this one.
  uint32_t expected_pages;
  uint64_t ledger;  // a kvx_abi_ledger; used only with a policy
  uint32_t record_bytes;
  uint32_t reserved;
};

// A head stream whose step would pass `planned_length`, or the tensors' `rows`, is left as it was,
// and the word at `faults` is set to one of these.
enum { KVX_ABI_FAULT_UNPLANNED_STEP = 1, KVX_ABI_FAULT_TOO_FEW_ROWS = 2 };

// The `window` of a class with no sliding window, so that one kernel can serve both kinds of layer.
#define KVX_ABI_NO_WINDOW 0x7fffffffu

// What is the same in every launch for one class of one cache. It lies in device memory, since
// Vulkan promises only 128 bytes for a launch's arguments.
struct kvx_abi_constants {
  uint64_t faults;  // host-visible
  uint32_t max_drop;
  uint32_t window;
  float scale;
  float softcap;
  uint32_t reserved[2];
};

// A step that only attends leaves its head streams as they were.
enum { KVX_ABI_OUT_IS_F32 = 1, KVX_ABI_ONLY_ATTENDS = 2 };

// Strides count elements, as {token, head}; channels are contiguous. Rows of k and v are aligned
// to gcd(dim, 8) elements.
struct kvx_abi_step_args {
  uint64_t items;
  uint64_t constants;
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
  uint32_t flags;  // KVX_ABI_OUT_IS_F32 and KVX_ABI_ONLY_ATTENDS
};

// Decodes one head stream's live tokens, oldest first. Rows past them get zeros and position -1.
// With `rows` 0, it reopens flushed slots instead: it decodes them into their rows of the rings.
struct kvx_abi_read_args {
  uint64_t record;     // of the layer to read
  uint64_t table;      // of the layer to read
  uint64_t keys;       // f32 [rows, dim], contiguous, or 0
  uint64_t values;     // the same
  uint64_t positions;  // i32 [rows], or 0
  uint32_t rows;
  uint32_t table_mask;
  uint32_t max_drop;
  uint32_t window;  // the sliding window, or KVX_ABI_NO_WINDOW
  // With a policy: the layer's arrays of positions and of one signal, and where the signal goes.
  uint64_t ledger_positions;
  uint64_t ledger_signal;
  uint64_t scores;           // f32 [rows], or 0
  uint32_t reopen_begin[2];  // for keys and for values
  uint32_t reopen_end[2];
};

// ---- Eviction ----------------------------------------------------------------------------------
//
// With a policy a step is several launches, of which each finds out on the device whether it has
// anything to do:
//
//   step:   STEP, whose items only attend      append: SCORE (NORMALIZE)
//           SCORE (OBSERVE)                            SCORE (OBSERVE)
//   both:   EVICT (RECORD, SELECT, TIDY), APPEND
//
// The three phases of EVICT are one launch for KVX_ABI_EACH_HEAD, and otherwise three. For
// KVX_ABI_ONE_SET they are RECORD | TIDY before each layer's APPEND; the cache's last layer then
// adds SELECT, and TIDY for all the layers of every class.
enum {
  KVX_ABI_NORMALIZE = 1,  // the log-sum-exp of the observed queries, in tiles of `queries`
  KVX_ABI_OBSERVE = 2,    // their attention to each slot, the step's too, in tiles of `queries`
  KVX_ABI_RECORD = 4,     // enters the step in the ledger
  KVX_ABI_SELECT = 8,     // marks the evicted; for several heads, by the item of KV head 0
  KVX_ABI_TIDY = 16,      // takes the supply, closes holes, and returns pages
  // These are launched between steps.
  KVX_ABI_DROP = 32,            // removes `drop` tokens, none of which the policy has acted on
  KVX_ABI_AT_ONCE = 64,         // makes SELECT due, with no slack
  KVX_ABI_SET_HINTS = 128,      // each token takes the row of `hints` that its position names
  KVX_ABI_SET_FIRST_KEYS = 256  // the `rows` of `k` replace the keys of the exact first tokens
};

// The budget of one layer of one sequence. A head stream with more than total + slack live tokens,
// and at least min_length, is cut to `total`. Heads that share a budget pool these counts.
struct kvx_abi_budget {
  uint32_t total;
  uint32_t pin_first;
  uint32_t recent;
  uint32_t slack;
  uint32_t min_length;
  uint32_t sure;    // heavy tokens that a head keeps under a shared budget
  uint32_t votes;   // that each query head casts
  float threshold;  // if the policy has one, tokens of lower priority go even within the budget
};

// A page that its head stream no longer holds. It is host-visible and zero until written, so the
// host knows that it is whole once no field is zero.
struct kvx_abi_returned {
  uint64_t page;
  uint32_t tag;
  uint32_t layer;  // counted from 1
};

// One of the head streams that choose together. For KVX_ABI_ONE_SET each layer's is listed;
// otherwise the class's first layer's, from which the kernel finds the others'.
struct kvx_abi_peer {
  uint64_t record;
  uint64_t arrays;
  uint64_t scratch;
  uint32_t capacity;
  uint32_t reserved;
};

// Where a policy keeps what it knows of one KV head of one sequence, in every layer of a class.
//
// The device owns the item's table: TIDY appends the supply's new pages to it, moves its entries,
// and returns all but the ceil((slots + covered - seen) / page_tokens) + 1 that it may need, where
// `slots` counts those pending. The host supplies enough for that many, and table room for all.
// A step that evicts and frees may rewrite pages, so they must not be shared then.
struct kvx_abi_ledger {
  uint64_t arrays;    // array a of layer l starts (l * ledger_words + a) * capacity words further
  uint64_t scratch;   // scratch_words * capacity words, which serve one layer's step at a time
  uint64_t budgets;   // a kvx_abi_budget for each layer
  uint64_t supply;    // page e of layer l is at entry l * (supply_mask + 1) + (e & supply_mask)
  uint64_t returned;  // a circular queue of kvx_abi_returned with room for every page held
  uint64_t returned_count;  // 4 bytes of device memory, which count the queue's entries
  uint64_t peers;           // unused for KVX_ABI_EACH_HEAD
  uint32_t capacity;        // a multiple of 32; at least the slots plus a step's tokens
  uint32_t prompt_start;    // of the latest prompt; a policy with `observed_queries` starts afresh
  uint32_t prompt_end;      // no step straddles it
  uint32_t supplied;        // pages ever, to each layer
  uint32_t supply_mask;
  uint32_t covered;  // the position that the supply reaches to
  uint32_t returned_mask;
  uint32_t tag;  // not zero; tells the heads that share a queue apart
  uint32_t peer_count;
  uint32_t reserved[9];
};

// Items are as a step's, with any nonzero `work`, and `planned_length` counts tokens seen. EVICT
// takes one for each head stream. SCORE's item takes the tiles piece, piece + pieces, ...
struct kvx_abi_policy_args {
  uint64_t items;
  uint64_t constants;
  uint64_t q;
  uint64_t k;
  uint64_t v;
  uint64_t sinks;
  uint64_t hints;  // f32 [rows, kv_heads], or 0
  uint32_t q_strides[2];
  uint32_t k_strides[2];
  uint32_t v_strides[2];
  uint32_t hint_strides[2];
  uint32_t rows;
  uint32_t layer;
  uint32_t layers;  // from `layer` on; more than 1 only where no phase reads the tensors
  uint32_t phases;
  uint32_t attended;  // STEP ran; of one token after the prompt, it leaves OBSERVE nothing to do
  uint32_t drop;
};

// ---- Memory ------------------------------------------------------------------------------------

// One thread block runs one command, and commands of one launch run in any order. Addresses and
// sizes are multiples of 4; either side may be host-visible.
struct kvx_abi_copy {
  uint64_t to;
  uint64_t from;  // 0: write zeros
  uint32_t bytes;
  uint32_t reserved[3];
};

struct kvx_abi_copy_args {
  uint64_t commands;  // aligned to 16
  uint32_t count;
  uint32_t reserved;
};

// The scan kernel only reads memory, which makes it the yardstick for a step's speed.
struct kvx_abi_scan_args {
  uint64_t from;
  uint64_t checksum;  // 4 bytes, which keep the loads alive
  uint32_t vectors;   // of 16 bytes
  uint32_t reserved;
};

// The arguments of a paged library's kernels, which work on an engine's own pool. This is part of
// library_abi.h's version, and follows kernel_abi.h's rules.
//
// A request's slot is its token's position. Pages are grouped in units, the fewest tokens after
// which a residual block is empty, and an engine's block is a whole number of units:
//
//   unit:  page | page | ... | a row for each exact first token that may lie in it | padding
//   row:   key, in 16 bits | value, in 16 bits
//
// Codes are written when the residual buffer's rule flushes them, or when their unit is complete if
// that comes first. They are read only once the rule has flushed them; until then the tail's rows
// serve. So results are those of kvx's own cache, and a complete unit can be shared at once.
#pragma once

#include <algorithm>
#include <numeric>

#include "abi/kernel_abi.h"
#include "support/arithmetic.h"

// Entry e of a request's row in `table` names the block for its units, or its tail rows, from
// e * per_block on. A tail's entries wrap around. Strides count bytes, and the table's entries.
struct kvx_abi_blocks {
  uint64_t first;
  uint64_t table;
  uint32_t count;  // a greater entry counts as the last block
  uint32_t block_stride;
  uint32_t head_stride;
  uint32_t per_block;
  uint32_t table_stride;
  uint32_t table_width;
};

struct kvx_abi_pool {
  kvx_abi_blocks pages;
  kvx_abi_blocks tail;  // unused with no residual buffer
};

// For KVX_ABI_STEP and KVX_ABI_APPEND. In their items `owner` is the request, `planned_length` its
// length after the step, and `record` a word that counts the `finishers`. APPEND writes pages and
// the tail. If that would overwrite rows that STEP reads, STEP's last finisher writes the tail.
struct kvx_abi_paged_step_args {
  kvx_abi_step_args step;
  kvx_abi_pool pool;
  int32_t null_block;  // a request whose newest token lies in it stores nothing; -1: none
  uint32_t reserved;
};

// Decodes one head stream's tokens from `first` on. Rows past `length` get zeros.
struct kvx_abi_paged_read_args {
  kvx_abi_pool pool;
  uint64_t keys;    // f32 [rows, dim], contiguous, or 0
  uint64_t values;  // the same
  uint32_t request;
  uint32_t kv_head;
  uint32_t length;
  uint32_t first;
  uint32_t rows;
  uint32_t reserved;
};

// One thread block turns the lengths into a work list, for the requests whose steps have from
// `fewest_tokens` to `most_tokens`. A job is a query tile of a head stream, or a part of its write.
struct kvx_abi_plan_args {
  uint64_t query_start;  // i32 [requests + 1]
  uint64_t seq_lens;     // i32 [requests]
  uint64_t items;        // grid + most_jobs
  uint64_t scratch;      // 2 * (requests + most_jobs) words
  uint64_t counters;     // 8 bytes for each thread block
  uint64_t arrivals;     // a word for each head stream
  uint64_t partials;     // 2 * grid * partial_bytes
  uint64_t constants;    // a kvx_abi_constants, which it writes
  uint32_t requests;
  uint32_t rows;  // a request with tokens past them is left out
  uint32_t kv_heads;
  uint32_t fewest_tokens;
  uint32_t most_tokens;
  uint32_t grid;
  uint32_t most_jobs;
  uint32_t work;     // KVX_ABI_ITEM_ATTEND or KVX_ABI_ITEM_FLUSH
  uint32_t queries;  // of a query tile, or the tokens of a part
  uint32_t partial_bytes;
  uint32_t most_pieces;
  // As in the host's planner, the bytes that could be read in the same time.
  uint32_t page_cost;
  uint32_t piece_cost;
  uint32_t tail_cost;
  uint32_t smallest_piece;
  uint32_t window;
  float scale;
  float softcap;
};

namespace kvx {

// A write of up to this many tokens is one that a decode step waits for. If it completes a residual
// block, that block is divided into parts.
inline constexpr int kFewTokens = 64;
inline constexpr int kPartsOfFewTokens = 4;

struct UnitLayout {
  explicit UnitLayout(const kvx_abi_layer_class& layer) : tokens(layer.page_tokens) {
    constexpr std::uint32_t kAlignment = 16;
    for (const kvx_abi_tensor& tensor : layer.tensors) {
      const bool inBlocks = tensor.residual_kind == KVX_ABI_RESIDUAL_BLOCK;
      if (inBlocks) tokens = std::lcm(tokens, tensor.residual_tokens);
      const std::uint32_t rows = tensor.residual_tokens + (inBlocks ? 0 : tensor.group_tokens);
      if (rows > 1) tailTokens = std::max(tailTokens, rows);
      tailSlides = tailSlides || (!inBlocks && tensor.residual_tokens > 0);
    }
    valueByte = roundUp(2 * layer.tensors[KVX_ABI_KEYS].dim, kAlignment);
    rowBytes = valueByte + roundUp(2 * layer.tensors[KVX_ABI_VALUES].dim, kAlignment);
    firstRowsByte = tokens / layer.page_tokens * layer.page_bytes;
    // Engines count whole bytes for each token.
    bytes = roundUp(firstRowsByte + std::min(layer.exact_first, tokens) * rowBytes, tokens);
  }

  std::uint32_t tokens;  // a multiple of 16
  std::uint32_t bytes = 0, firstRowsByte = 0;
  std::uint32_t rowBytes = 0, valueByte = 0;
  std::uint32_t tailTokens = 0;  // the longest residual buffer, and one token more; 0: none
  bool tailSlides = false;       // so it is not empty at the end of a unit
};

}  // namespace kvx

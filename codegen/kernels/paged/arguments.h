// The structs of paged_abi.h, as a kernel reads them.
#pragma once

#include "abi/paged_abi.h"
#include "codegen/kernels/records.h"

namespace kvx::ir {

// `start` is the struct's offset within the kernel's arguments.
#define KVX_FIELD(Type, name, field) Type name = at<Type>(start + offsetof(Abi, field))

struct BlockArguments : Arguments {
  using Abi = kvx_abi_blocks;
  explicit BlockArguments(std::size_t start) : start(start) {}

  std::size_t start;
  KVX_FIELD(I64, first, first);
  KVX_FIELD(I64, table, table);
  KVX_FIELD(I32, count, count);
  KVX_FIELD(I32, blockStride, block_stride);
  KVX_FIELD(I32, headStride, head_stride);
  KVX_FIELD(I32, perBlock, per_block);
  KVX_FIELD(I32, tableStride, table_stride);
  KVX_FIELD(I32, tableWidth, table_width);
};

struct PoolArguments {
  explicit PoolArguments(std::size_t start)
      : pages(start), tail(start + offsetof(kvx_abi_pool, tail)) {}

  BlockArguments pages, tail;
};

struct PagedStepArguments : StepArguments {
  PoolArguments pool{offsetof(kvx_abi_paged_step_args, pool)};
  I32 nullBlock = at<I32>(offsetof(kvx_abi_paged_step_args, null_block));
  I32 padding = at<I32>(offsetof(kvx_abi_paged_step_args, reserved));
};

struct PagedReadArguments : Arguments {
  using Abi = kvx_abi_paged_read_args;

  std::size_t start = 0;
  PoolArguments pool{start};
  KVX_FIELD(I64, keys, keys);
  KVX_FIELD(I64, values, values);
  KVX_FIELD(I32, request, request);
  KVX_FIELD(I32, kvHead, kv_head);
  KVX_FIELD(I32, length, length);
  KVX_FIELD(I32, first, first);
  KVX_FIELD(I32, rows, rows);
  KVX_FIELD(I32, reserved, reserved);
};

struct PlanArguments : Arguments {
  using Abi = kvx_abi_plan_args;

  std::size_t start = 0;
  KVX_FIELD(I64, queryStart, query_start);
  KVX_FIELD(I64, seqLens, seq_lens);
  KVX_FIELD(I64, items, items);
  KVX_FIELD(I64, scratch, scratch);
  KVX_FIELD(I64, counters, counters);
  KVX_FIELD(I64, arrivals, arrivals);
  KVX_FIELD(I64, partials, partials);
  KVX_FIELD(I64, constants, constants);
  KVX_FIELD(I32, requests, requests);
  KVX_FIELD(I32, rows, rows);
  KVX_FIELD(I32, kvHeads, kv_heads);
  KVX_FIELD(I32, fewestTokens, fewest_tokens);
  KVX_FIELD(I32, mostTokens, most_tokens);
  KVX_FIELD(I32, grid, grid);
  KVX_FIELD(I32, mostJobs, most_jobs);
  KVX_FIELD(I32, work, work);
  KVX_FIELD(I32, queries, queries);
  KVX_FIELD(I32, partialBytes, partial_bytes);
  KVX_FIELD(I32, mostPieces, most_pieces);
  KVX_FIELD(I32, pageCost, page_cost);
  KVX_FIELD(I32, pieceCost, piece_cost);
  KVX_FIELD(I32, tailCost, tail_cost);
  KVX_FIELD(I32, smallestPiece, smallest_piece);
  KVX_FIELD(I32, window, window);
  KVX_FIELD(F32, scale, scale);
  KVX_FIELD(F32, softcap, softcap);
};

#undef KVX_FIELD

}  // namespace kvx::ir

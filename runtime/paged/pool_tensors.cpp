#include "runtime/paged/pool_tensors.h"

#include "runtime/device/tensors.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kBlockAlignment = 16;
constexpr std::uint32_t kWidestTable = 1 << 28;

struct BlocksRule {
  const char* name;
  const char* tableName;
  const char* part;  // of which a head's share of a block is made
  std::uint32_t partBytes;
};

// A rule has one axis of any extent, and these tensors have two. A wrong rank is refused later.
std::uint32_t lastExtent(const DLTensor* tensor, int axes, const char* name) {
  if (!tensor || tensor->ndim != axes || !tensor->shape) return 1;
  const std::int64_t extent = tensor->shape[axes - 1];
  require(extent > 0 && extent <= INT32_MAX, name, "'s last dimension is ", extent, ", not 1 to ",
          INT32_MAX);
  return static_cast<std::uint32_t>(extent);
}

kvx_abi_blocks checkBlocks(const DLTensor* memory, const DLTensor* table, const BlocksRule& rule,
                           std::uint32_t kvHeads, std::uint32_t requests, Driver& driver) {
  const std::uint32_t bytes = lastExtent(memory, 3, rule.name);
  const TensorView blocks = checkTensor(memory,
                                        {.name = rule.name,
                                         .types = {kBytes},
                                         .axes = {{"block"}, {"head", kvHeads}, {"byte", bytes}},
                                         .alignment = kBlockAlignment,
                                         .written = true},
                                        driver);
  require(blocks.rows > 0, rule.name, " is empty");
  require(bytes % rule.partBytes == 0, rule.name, " has ", bytes,
          " bytes for each block and head, which is not a whole number of ", rule.part, "s of ",
          rule.partBytes);

  const std::uint32_t width = lastExtent(table, 2, rule.tableName);
  const TensorView entries = checkTensor(
      table, {.name = rule.tableName, .types = {kInt32}, .axes = {kRows, {"column", width}}},
      driver);
  require(entries.rows >= requests, rule.tableName, " has ", entries.rows,
          entries.rows == 1 ? " row" : " rows", ", but ", requests, " are needed");
  require(entries.strides[0] <= kWidestTable, rule.tableName, " has a row stride of ",
          entries.strides[0], ", not up to ", kWidestTable);
  return {.first = blocks.address,
          .table = entries.address,
          .count = blocks.rows,
          .block_stride = blocks.strides[0],
          .head_stride = blocks.strides[1],
          .per_block = bytes / rule.partBytes,
          .table_stride = entries.strides[0],
          .table_width = width};
}

}  // namespace

kvx_abi_pool checkPool(const kvx_paged_pool& pool, const ClassLayout& layout,
                       std::uint32_t requests, Driver& driver) {
  const UnitLayout unit(layout.abi);
  kvx_abi_pool checked{.pages = checkBlocks(pool.blocks, pool.block_table,
                                            {"blocks", "block_table", "unit", unit.bytes},
                                            layout.kvHeads, requests, driver)};
  if (unit.tailTokens == 0) {
    require(!pool.tail && !pool.tail_table, "tail is given, but the layout has none");
    return checked;
  }
  checked.tail =
      checkBlocks(pool.tail, pool.tail_table, {"tail", "tail_table", "row", unit.rowBytes},
                  layout.kvHeads, requests, driver);
  const std::uint64_t rows = std::uint64_t{checked.tail.per_block} * checked.tail.table_width;
  const std::uint32_t needed = unit.tailTokens + layout.maxDrop;
  require(rows >= needed && rows <= INT32_MAX, "tail and tail_table give a request ", rows,
          " rows, not ", needed, " to ", INT32_MAX);
  return checked;
}

}  // namespace kvx::runtime

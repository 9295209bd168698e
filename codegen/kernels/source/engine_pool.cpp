#include "codegen/kernels/source/engine_pool.h"

#include "codegen/kernels/kernels.h"
#include "codegen/kernels/source/exact_rows.h"

namespace kvx::ir {

I32 writtenAt(const TensorLayout& tensor, const UnitLayout& unit, I32 length) {
  return max(flushedAt(tensor, length), length - length % static_cast<int>(unit.tokens));
}

EnginePool::EnginePool(const LayerSpec& layer, const PageLayout& layout, const PoolArguments& pool,
                       I32 request, I32 kvHead, I32 length)
    : pageLayout_(layout),
      pool_(pool),
      unit_(describeLayer(layer)),
      exactFirst_(layer.exactFirst),
      request_(request),
      kvHead_(kvHead),
      length_(length) {}

// Entries that no step needs may hold anything, and pages are looked up ahead of their use.
I32 EnginePool::number(const BlockArguments& blocks, I32 entry) const {
  const Address row = Address(blocks.table).at(request_, blocks.tableStride * 4);
  return clamp(loadWord(row + entry * 4), 0, blocks.count - 1);
}

Address EnginePool::block(const BlockArguments& blocks, I32 entry) const {
  const Address first = Address(blocks.first).at(number(blocks, entry), blocks.blockStride);
  return first.at(kvHead_, blocks.headStride);
}

I32 EnginePool::entryOfUnit(I32 index) const {
  return clamp(index / pool_.pages.perBlock, 0, pool_.pages.tableWidth - 1);
}

I32 EnginePool::blockOf(I32 slot) const {
  return number(pool_.pages, entryOfUnit(slot / static_cast<int>(unit_.tokens)));
}

Address EnginePool::unit(I32 index) const {
  const BlockArguments& pages = pool_.pages;
  return block(pages, entryOfUnit(index)) + index % pages.perBlock * static_cast<int>(unit_.bytes);
}

I64 EnginePool::page(I32 index) const {
  const int pages = static_cast<int>(unit_.tokens) / pageLayout_.tokens;
  return (unit(index / pages) + index % pages * pageLayout_.bytes).device();
}

I32 EnginePool::flushed(Side side) const { return flushedAt(pageLayout_[side], length_); }

int EnginePool::byteInRow(Side side) const {
  return side == kKeys ? 0 : static_cast<int>(unit_.valueByte);
}

Address EnginePool::firstRow(Side side, I32 slot) const {
  const int tokens = static_cast<int>(unit_.tokens);
  return unit(exactFirst_ > tokens ? slot / tokens : I32(0)) +
         (slot % tokens * static_cast<int>(unit_.rowBytes) +
          (static_cast<int>(unit_.firstRowsByte) + byteInRow(side)));
}

Address EnginePool::tailRow(Side side, I32 slot) const {
  const BlockArguments& tail = pool_.tail;
  return block(tail, slot / tail.perBlock % tail.tableWidth) +
         (slot % tail.perBlock * static_cast<int>(unit_.rowBytes) + byteInRow(side));
}

Address EnginePool::exactRow(Side side, I32 slot) const {
  if (longestResidual(pageLayout_[side]) == 0) return firstRow(side, slot);
  if (exactFirst_ == 0) return tailRow(side, slot);
  return select(slot < exactFirst_, firstRow(side, slot).device(), tailRow(side, slot).device());
}

PagedStep::PagedStep(const KernelContext& context, Address records, const PoolArguments& pool)
    : Work(context, records),
      EnginePool(layer, layout, pool, item.owner, item.kvHead, item.plannedLength - item.tokens) {}

Address PagedStep::stepRow(Side side, I32 slot) const {
  const I32 row = item.firstRow + (slot - length());
  return side == kKeys ? rowOf(arguments.k, arguments.kStrides, row, item.kvHead, 2)
                       : rowOf(arguments.v, arguments.vStrides, row, item.kvHead, 2);
}

Address PagedStep::exactRow(Side side, I32 slot) const {
  if (longestResidual(layout[side]) == 0 && layer.exactFirst == 0) return stepRow(side, slot);
  return select(slot < length(), EnginePool::exactRow(side, slot).device(),
                stepRow(side, slot).device());
}

}  // namespace kvx::ir

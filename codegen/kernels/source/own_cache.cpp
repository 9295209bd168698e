#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

PageTable::PageTable(const KernelContext& context, const Item& item)
    : PageTable(Address(item.table).at(context.arguments.layer, (item.tableMask + 1) * 8),
                item.tableMask) {}

Rings::Rings(const LayerSpec& layer, const PageLayout& layout, Address record, const Header& header,
             I32 maxDrop)
    : layout_(layout),
      record_(record),
      removedSlots_(layer.eviction ? header.removedSlots : 0),
      exactFirst_(layer.exactFirst) {
  constexpr int kAlignment = KVX_ABI_RING_ALIGNMENT;
  I32 bytes = sizeof(kvx_abi_header);
  for (const Side side : {kKeys, kValues}) {
    const kvx_abi_tensor tensor = describeTensor(layout[side]);
    const int fewest = static_cast<int>(kvx_abi_ring_tokens(&tensor, 0));
    const int perDrop = static_cast<int>(kvx_abi_ring_tokens(&tensor, 1)) - fewest;
    tokens_[side] = maxDrop * perDrop + fewest;
    offsets_[side] = bytes;
    bytes = bytes + divideUp((tokens_[side] + exactFirst_) * (2 * layout[side].dim), kAlignment) *
                        kAlignment;
  }
}

Address Rings::row(Side side, I32 slot) const {
  return record_ +
         (offsets_[side] + (slot + removedSlots_) % tokens_[side] * (2 * layout_[side].dim));
}

Address Rings::firstRow(Side side, I32 slot) const {
  return record_ + (offsets_[side] + (tokens_[side] + slot) * (2 * layout_[side].dim));
}

Address Rings::exactRow(Side side, I32 slot, I32 flushed) const {
  if (exactFirst_ == 0) return row(side, slot);
  return select(slot < min(flushed, exactFirst_), firstRow(side, slot).device(),
                row(side, slot).device());
}

Address recordOf(const KernelContext& context, const Item& item) {
  return Address(item.record).at(context.arguments.layer, item.recordBytes);
}

std::vector<RecordToStage> recordsToStage(const KernelContext& context, const Item& item) {
  std::vector<RecordToStage> records{{recordOf(context, item), kStagedHeaderBytes}};
  if (context.layer.eviction) records.push_back({item.ledger, sizeof(kvx_abi_ledger)});
  return records;
}

Step::Step(const KernelContext& context, Address records, bool storesSurvivors)
    : Work(context, records),
      storesSurvivors(storesSurvivors),
      header(records + kHeaderByte),
      record(recordOf(context, item)),
      table(context, item),
      rings(layer, layout, record, header, constants.maxDrop),
      policy(records + kLedgerByte) {
  if (!layer.eviction) return;
  ledger.emplace(layer, policy.arrays, policy.scratch, policy.capacity, arguments.layer);
}

I32 Step::newFlushed(Side side) const {
  if (storesSurvivors) return header.nextFlushed[side];
  return max(header.flushed[side], flushedAt(layout[side], newLength()));
}

Address Step::stepRow(Side side, I32 slot) const {
  const I32 token = storesSurvivors ? positionOf(loadWord(ledger->position(slot))) - header.position
                                    : slot - header.length;
  const I32 row = item.firstRow + token;
  return side == kKeys ? rowOf(arguments.k, arguments.kStrides, row, item.kvHead, 2)
                       : rowOf(arguments.v, arguments.vStrides, row, item.kvHead, 2);
}

Address Step::exactRow(Side side, I32 slot) const {
  return select(slot < header.length, rings.exactRow(side, slot, header.flushed[side]).device(),
                stepRow(side, slot).device());
}

Bool isAsPlanned(const Step& step) {
  const Bool planned = step.header.position + step.item.tokens <= step.item.plannedLength;
  const Bool fits = step.item.firstRow + step.item.tokens <= step.arguments.rows;
  when(!(planned & fits) & (step.team.thread == 0), [&] {
    store(step.constants.faults,
          select(planned, I32(KVX_ABI_FAULT_TOO_FEW_ROWS), I32(KVX_ABI_FAULT_UNPLANNED_STEP)));
  });
  return planned & fits;
}

}  // namespace kvx::ir

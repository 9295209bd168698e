#include "codegen/kernels/item_loop.h"

namespace kvx::ir {

void forEachItem(const StepContext& context, Address records,
                 llvm::function_ref<void(const Item&, Address)> body) {
  Var<I64> next = Address(context.arguments.items).at(blockId(), kRecordBytes).device();
  loopWhile([&] { return isNonZero(next); },
            [&] {
              const Address at = next;
              const Item item(at);
              next = item.next;
              when(item.work != 0, [&] {
                body(item, at);
                // Read again, so that it holds no register in between.
                next = Item(records).next;
                syncBlock();
              });
            });
}

void stageRecords(const StepContext& context, const Item& item, Address at, Address records,
                  Body meanwhile) {
  const Team& team = context.team;
  std::vector<Address> sources{at, context.streamOf(item).record()};
  if (context.layer.eviction) sources.emplace_back(item.ledger);
  Words words;
  for (const Address source : sources) words.push_back(loadWord(source + team.lane * 4));
  if (meanwhile) meanwhile();
  when(team.warp == 0, [&] {
    for (int i = 0; i < std::ssize(words); ++i) {
      store(records + team.lane * 4 + i * kRecordBytes, words[i]);
    }
  });
  syncBlock();
}

Bool isAsPlanned(const Step& step) {
  const Bool planned = step.header.position + step.item.tokens <= step.item.plannedLength;
  const Bool fits = step.item.firstRow + step.item.tokens <= step.arguments.rows;
  when(!(planned & fits) & (step.team.thread == 0), [&] {
    store(step.arguments.faults,
          select(planned, I32(KVX_ABI_FAULT_TOO_FEW_ROWS), I32(KVX_ABI_FAULT_UNPLANNED_STEP)));
  });
  return planned & fits;
}

}  // namespace kvx::ir

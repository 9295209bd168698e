#include "codegen/kernels/item_loop.h"

namespace kvx::ir {

void forEachItem(const KernelContext& context, Address records,
                 llvm::function_ref<void(const Item&, Address)> body) {
  Var<I64> next = Address(context.arguments.items).at(blockId(), kRecordBytes).device();
  loopWhile([&] { return isNonZero(next); },
            [&] {
              const Address at = next;
              const Item item(at);
              next = item.next;
              when(item.work != 0, [&] {
                body(item, at);
                // The link is read again, so that it holds no register while the body runs.
                next = Item(records).next;
                syncBlock();
              });
            });
}

void stageRecords(const KernelContext& context, Address at, llvm::ArrayRef<Address> ofSource,
                  Address records, Body meanwhile) {
  const Team& team = context.team;
  std::vector<Address> sources{at, context.arguments.constants};
  llvm::append_range(sources, ofSource);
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

}  // namespace kvx::ir

#include "codegen/kernels/item_loop.h"

namespace kvx::ir {

void forEachItem(const KernelContext& context, Address records,
                 llvm::function_ref<void(const Item&, Address)> body) {
  Var<I64> next = Address(context.arguments.items).at(blockId(), kItemBytes).device();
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

void stageRecords(const KernelContext& context, Address at, llvm::ArrayRef<RecordToStage> ofSource,
                  Address records, Body meanwhile) {
  const Team& team = context.team;
  constexpr int kWarpBytes = 4 * kLanes;
  std::vector<RecordToStage> all{{at, kItemBytes},
                                 {context.arguments.constants, sizeof(kvx_abi_constants)}};
  llvm::append_range(all, ofSource);
  // Short records share a warp's load.
  Words words;
  I64 from;
  int filled = 0;
  for (const auto& [record, bytes] : all) {
    const I64 mine = (record + (team.lane * 4 - filled)).device();
    from = filled == 0 ? mine : select(team.lane * 4 < filled, from, mine);
    filled = (filled + bytes) % kWarpBytes;
    if (filled == 0) words.push_back(loadWord(from));
  }
  if (filled > 0) words.push_back(loadWord(select(team.lane * 4 < filled, from, at.device())));
  if (meanwhile) meanwhile();
  when(team.warp == 0, [&] {
    for (int i = 0; i < std::ssize(words); ++i) {
      store(records + team.lane * 4 + i * kWarpBytes, words[i]);
    }
  });
  syncBlock();
}

}  // namespace kvx::ir

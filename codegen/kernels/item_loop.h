// Takes a thread block through its list of items.
#pragma once

#include "codegen/kernels/work.h"

namespace kvx::ir {

struct RecordToStage {
  Address at;
  int bytes;
};

// `body` gets each item and its address, and must call `stageRecords`.
void forEachItem(const KernelContext& context, Address records,
                 llvm::function_ref<void(const Item&, Address)> body);

// Brings the item at `at`, the constants and the source's own records to `records` in shared
// memory, and synchronizes. `meanwhile` runs while the loads are on their way, since each round
// trip to device memory takes a microsecond.
void stageRecords(const KernelContext& context, Address at, llvm::ArrayRef<RecordToStage> ofSource,
                  Address records, Body meanwhile = nullptr);

}  // namespace kvx::ir

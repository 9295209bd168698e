// Takes a block through its list of items.
#pragma once

#include "codegen/kernels/source/head_stream.h"

namespace kvx::ir {

// `body` may ask for memory, and then calls `stageRecords`.
void forEachItem(const StepContext& context, Address records,
                 llvm::function_ref<void(const Item&, Address)> body);

// Brings the item at `at`, its stream's header and any kvx_abi_ledger to `records`, and
// synchronizes. `meanwhile` runs while they are on their way: each round trip is a microsecond.
void stageRecords(const StepContext& context, const Item& item, Address at, Address records,
                  Body meanwhile = nullptr);

// Reports a fault if not.
Bool isAsPlanned(const Step& step);

}  // namespace kvx::ir

#include "codegen/kernels/attention/block_attention.h"

#include "codegen/kernels/attention/decoded/decoding.h"
#include "codegen/kernels/attention/level_table.h"

namespace kvx::ir {

std::unique_ptr<BlockAttention> blockAttentionFor(const KernelContext& context,
                                                  const Schedule& schedule,
                                                  const SharedLayout& shared, Access access) {
  if (schedule.method == Method::Channels)
    return attendByChannels(context, schedule, shared, access);
  if (schedule.method == Method::Cooperative) {
    return attendCooperatively(context, schedule, shared, access);
  }
  return (schedule.hasProducers() ? attendTogether : attendByWarps)(context, schedule, shared,
                                                                    access);
}

void stageLevelTables(const KernelContext& context, const Schedule& schedule,
                      const SharedLayout& shared) {
  const FloatType dtype = context.layer.dtype;
  for (const Side side : {kKeys, kValues}) {
    if (shared.hasPairTable[side]) {
      if (side == kKeys || shared.levelTables[kValues] != shared.levelTables[kKeys]) {
        stagePairTable(context, side, Address::shared(shared.levelTables[side]));
      }
      continue;
    }
    const bool decodes = schedule.method != Method::Codes;
    stageLevelTable(context, side, decodes ? Decoding(context.layout[side], dtype).type : dtype,
                    Address::shared(shared.levelTables[side]));
  }
}

}  // namespace kvx::ir

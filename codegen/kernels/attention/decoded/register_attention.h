// Attention for 16 or 32 queries. Each warp decodes its own pages into its registers, where they
// are mma's B operand.
#pragma once

#include "codegen/kernels/attention/attention.h"

namespace kvx::ir {

// Whether a single stage can take a page's keys and its values in turn. See PagePipeline.
bool copiesBySides(const LayerSpec& layer, const Target& target, const Schedule& schedule);

// The whole thread block must call this, and then synchronize. `scratch` is the warp's own.
void stageQueryFragments(const KernelContext& context, const Item& item, const Schedule& schedule,
                         const SharedLayout& shared, Address scratch);

std::unique_ptr<Attention> attendInRegisters(const Pass& pass, const Schedule& schedule,
                                             const SharedLayout& shared);

}  // namespace kvx::ir

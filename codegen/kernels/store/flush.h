// Quantizes the tokens that a step pushes out of the residual buffer, from the rings and the step's
// tensors into pages. It writes only what this step's attention ignores, so both run at once.
#pragma once

#include "codegen/kernels/source/own_cache.h"
#include "codegen/kernels/store/page_writer.h"

namespace kvx::ir {

// Does this warp's share of the item's part of quantizing each side's slots.
void flushSlots(const Work& work, const Source& source, Address scratch, FlushSize size,
                llvm::function_ref<Slots(Side)> slotsOf);
// The same in kvx's own cache, for the slots that the step flushes.
void flush(const Step& step, Address scratch, FlushSize size);

// The scratch of each of a thread block's warps.
struct BlockScratch {
  [[nodiscard]] Address of(I32 warp) const { return first + warp * bytesOfWarp; }

  Address first;
  int bytesOfWarp;
};

// The whole thread block fills `page` with flushed tokens, whose slots are listed at `origins`.
// Codes move as they are, except that groups of one channel are quantized again.
void rewritePage(const Step& step, Address page, Address origins, const BlockScratch& scratch);

}  // namespace kvx::ir

// Quantizes the tokens that a step pushes out of the residual buffer, from the rings and the step's
// tensors into pages. It writes only what this step's attention ignores, so both run at once.
#pragma once

#include "codegen/kernels/source/own_cache.h"
#include "codegen/kernels/store/page_writer.h"

namespace kvx::ir {

// Does this warp's share of the item's part of the flush.
void flush(const Step& step, Address scratch, FlushSize size);

// Does this warp's share of filling `page` with flushed tokens, whose slots are listed at
// `origins`. Groups within a token move as they are; groups across tokens are quantized again.
void rewritePage(const Step& step, Address page, Address origins, Address scratch);

}  // namespace kvx::ir

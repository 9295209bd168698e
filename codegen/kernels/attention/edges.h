// Cuts what a query tile sees into full pages, which all its queries see whole, and edges. The
// edges are the start of a sliding window, the partly filled last page, the residual buffers and
// the step's own tokens.
#pragma once

#include "codegen/kernels/attention/attention.h"

namespace kvx::ir {

// The pages that need no mask, as [begin, end).
Slots fullPages(const Pass& pass, int queries);

// Gives this warp its share of the edges, if the item has them, and leaves the attention ready for
// coded values.
void attendEdges(const Pass& pass, int queries, Attention& attention);

}  // namespace kvx::ir

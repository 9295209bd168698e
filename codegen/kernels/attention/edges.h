// Cuts what a query tile sees into full pages, of which all its queries see everything, and edges:
// a window's start, the last page's part, the rings and the step's own tokens.
#pragma once

#include "codegen/kernels/attention/attention.h"

namespace kvx::ir {

// The pages that need no mask, as [begin, end).
Slots fullPages(const Pass& pass, int queries);

// Gives this warp its share of the edges, if the item has them, and leaves the attention ready for
// coded values.
void attendEdges(const Pass& pass, int queries, Attention& attention);

}  // namespace kvx::ir

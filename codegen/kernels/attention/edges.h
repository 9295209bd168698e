// Cuts what a query tile sees into full pages, which all its queries see whole, and edges. The
// edges are the start of a sliding window, the partly filled last page, the residual buffers and
// the step's own tokens.
#pragma once

#include "codegen/kernels/attention/attention.h"

namespace kvx::ir {

// The pages that need no mask, as [begin, end).
Slots fullPages(const Pass& pass, int queries);

// Those of the full pages that fall to the item's piece.
Slots pagesOfPiece(const Pass& pass, const Slots& full);

// The slots that fall to the item's piece, edges and full pages alike, of those whose keys and
// values are coded or not as given.
Slots segmentOf(const Pass& pass, int queries, bool codedKeys, bool codedValues);

// Gives this warp its share of the edges, if the item has them, and leaves the attention ready for
// coded values.
void attendEdges(const Pass& pass, int queries, Attention& attention);

// The exact first slots that the item attends to. The other functions here leave them out.
Slots firstSlots(const Pass& pass, int queries);

}  // namespace kvx::ir

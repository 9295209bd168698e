// Each warp's slice of 16 queries. A rotation mixes all of a query's channels, which are too many
// for one warp's registers, so the queries pass through shared memory as floats.
#pragma once

#include "codegen/kernels/attention/decoded/channel_slices.h"

namespace kvx::ir {

// The whole thread block must call this. Each warp parks its fragments in `own`.
void stageSliceQueries(const KernelContext& context, const Item& item, const ChannelSlices& slices,
                       Address common, Address own);

// The whole thread block rotates kRotatedQueries rows, and synchronizes before and after.
void rotateTogether(const TensorLayout& tensor, const Team& team, const Rows& rows);

}  // namespace kvx::ir

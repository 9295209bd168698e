// Merges the warps' partial results, and then the pieces', always in the same order.
#pragma once

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

// The whole thread block calls this before it attends.
void announcePiece(const Pass& pass, const StepArguments& outputs, const Schedule& schedule);

// The whole thread block calls this, once it has synchronized. Returns whether this was the query
// tile's last piece to finish, after which no piece reads the source.
Bool mergePartials(const Pass& pass, const StepArguments& outputs, const Schedule& schedule,
                   const SharedLayout& shared);

}  // namespace kvx::ir

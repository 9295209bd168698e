// Merges the warps' partial results, and then the pieces', always in the same order.
#pragma once

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

// The whole thread block calls this, once it has synchronized. Returns whether this was the piece
// that wrote the query tile's output.
Bool mergePartials(const Pass& pass, const StepArguments& outputs, const Schedule& schedule,
                   const SharedLayout& shared);

}  // namespace kvx::ir

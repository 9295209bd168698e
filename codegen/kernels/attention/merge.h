// Merges the warps' partial results, and then the pieces', always in the same order.
#pragma once

#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx::ir {

// By the whole block, once it has synchronized. Says whether this was the piece that wrote the
// query tile's output.
Bool mergePartials(const Pass& pass, const StepArguments& outputs, const Schedule& schedule,
                   const SharedLayout& shared);

}  // namespace kvx::ir

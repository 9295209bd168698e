// Merges the warps' partial results, and then the pieces', always in the same order.
#pragma once

#include "codegen/kernels/shared_layout.h"
#include "codegen/kernels/source/head_stream.h"

namespace kvx::ir {

// By the whole block, once it has synchronized. Says whether this was the piece that wrote the
// query tile's output.
Bool mergePartials(const Step& step, const StepArguments& outputs, const Schedule& schedule,
                   const SharedPlan& shared);

}  // namespace kvx::ir

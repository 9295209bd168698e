// The wrappers for lane.warpgroup_mma, which the prelude cannot hold: each shape needs its own.
#pragma once

#include <string>

#include "codegen/ir/lane.h"

namespace kvx::cuda {

// Operations of one shape have the same name.
std::string wrapperName(lane::WarpgroupMmaOp op);
// Defines `void name(float* sums, const u32* a, u32 b)`.
std::string wrapperDefinition(lane::WarpgroupMmaOp op);

// Such code is for one architecture alone, and no later GPU can compile its PTX.
bool usesWarpgroups(llvm::StringRef source);

}  // namespace kvx::cuda

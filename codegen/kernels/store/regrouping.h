// Chooses grids for groups of one channel whose tokens were quantized before.
//
// Every new grid adds to a token's error, and a grid that it already lies on adds nothing. So all
// groups of a channel take the levels of one anchor, which the head stream's first group gives, and
// a token loses only in its first repack. A group keeps a grid of its own only if the anchor would
// move some value much further.
#pragma once

#include "codegen/kernels/store/survey.h"

namespace kvx::ir {

using EachValue = llvm::function_ref<void(llvm::function_ref<void(int group, F32 value)>)>;

// `firstGrids` are those of the head stream's first group.
std::vector<Grid> gridsForRegrouping(const TensorLayout& tensor, const FormatPrograms& programs,
                                     llvm::ArrayRef<GroupFacts> facts,
                                     llvm::ArrayRef<Grid> firstGrids, EachValue eachValue);

}  // namespace kvx::ir

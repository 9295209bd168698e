// Lets a layer that was never tuned use the entries of one that is much like it.
#pragma once

#include <llvm/ADT/ArrayRef.h>

#include <string>

#include "abi/tuning_db.h"
#include "codegen/targets/target.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// The nearest other shape that has entries for a kernel and a target that the layer's own has none
// for, or else an empty string. It has the same layout and head dims, and fills the same query
// tile. It may differ in its type, in its query heads, and in having no window, soft cap or sinks.
std::string similarShape(const LayerSpec& layer, const TuningDatabase& database,
                         llvm::ArrayRef<Target> targets);

}  // namespace kvx

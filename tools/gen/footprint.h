// --plan: the memory that a cache would take.
#pragma once

#include <llvm/Support/Error.h>

#include <string>

#include "tools/gen/options.h"

namespace kvx::gen {

// For people, or as JSON if the options say so.
llvm::Expected<std::string> describeFootprint(const CacheSpec& cache, Workload workload,
                                              const Options& options);

}  // namespace kvx::gen

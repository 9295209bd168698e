// A cache's policy as the runtime will see it.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <optional>
#include <vector>

#include "abi/library_abi.h"
#include "dsl/resolve/spec.h"

namespace kvx {

struct PolicyDescription {
  kvx_abi_policy abi;  // without its pointers
  llvm::StringRef name;
  std::vector<llvm::StringRef> signals;
};

// Nothing if the cache does not evict.
std::optional<PolicyDescription> describePolicy(const CacheSpec& cache);

}  // namespace kvx

// The tuning entries that a new library is built with.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/Error.h>

#include <string>
#include <vector>

#include "abi/tuning_db.h"
#include "codegen/targets/target.h"
#include "tools/gen/options.h"

namespace kvx::gen {

struct Tuning {
  TuningDatabase database;
  std::vector<std::string> similarShapes;  // by class
  bool changesFile = false;                // whether the folder's tuning.json must be written
  std::vector<std::string> warnings;       // what was left out, and why
};

// The output folder's own entries, with those for this cache and these targets from --db, which
// win over them, or else from the shipped databases, which do not.
llvm::Expected<Tuning> gatherTuning(const Options& options, const CacheSpec& cache,
                                    llvm::ArrayRef<Target> targets);

}  // namespace kvx::gen

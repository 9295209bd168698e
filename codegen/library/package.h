// The text of the files that describe a compiled library.
#pragma once

#include <string>
#include <vector>

#include "codegen/library/compile.h"
#include "codegen/library/folder.h"
#include "dsl/load.h"

namespace kvx {

inline std::string libraryFileName(const CacheSpec& cache) {
  return "libkvx_" + cache.name + ".so";
}

// One C file that holds every image, and exports the query of library_abi.h.
std::string printLibrarySource(const CacheSpec& cache, const CompiledKernels& compiled);

// Everything in a library's folder but its tuning database.
llvm::Expected<FolderContents> packageLibrary(const LoadedSpec& spec,
                                              const CompiledKernels& compiled);

}  // namespace kvx

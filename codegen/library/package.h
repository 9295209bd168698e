// The text of the files that describe a compiled library.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "codegen/library/compile.h"
#include "codegen/library/folder.h"
#include "dsl/resolve/load.h"

namespace kvx {

inline std::string libraryFileName(const CacheSpec& cache) {
  return "libkvx_" + cache.name + ".so";
}

// One C file that holds every image, and exports the query of library_abi.h.
std::string printLibrarySource(const CacheSpec& cache, const CompiledKernels& compiled,
                               llvm::ArrayRef<std::string> similarShapes);

// What decided the kernels, beside the spec, the targets and the tuning database.
struct Constraints {
  std::vector<std::string> schedules;      // that were forced
  std::set<std::string> devices;           // the descriptions of the Vulkan devices that they fit
  std::vector<std::string> similarShapes;  // by class; see similar_shape.h
};

// Everything in a library's folder but its tuning database.
llvm::Expected<FolderContents> packageLibrary(const LoadedSpec& spec,
                                              const CompiledKernels& compiled,
                                              const Constraints& constraints);

}  // namespace kvx

// CUDA C++ to PTX and a cubin, through the machine's own NVRTC.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <optional>
#include <string>
#include <vector>

namespace kvx {

// What ptxas reports of a kernel.
struct Resources {
  int registers = 0;
  int spillBytes = 0;  // stored and loaded
  int localBytes = 0;  // the stack frame
};

struct CudaImage {
  std::string ptx, cubin;
  std::optional<Resources> resources;  // absent if NVRTC's log has none
};

// `target` is "sm_90" or the like. May be called from several threads.
llvm::Expected<CudaImage> compileCuda(const std::string& source, llvm::StringRef target);

struct NvrtcDescription {
  std::string file;
  std::string version;            // "13.0"
  std::vector<int> capabilities;  // that it compiles for, such as 90
};

// NVRTC is the file that KVX_NVRTC names. Otherwise it is version 13 or 12, from the folders of
// KVX_NVRTC_PATH or the loader's search, preferring one that the driver is new enough for.
llvm::Expected<NvrtcDescription> describeNvrtc();

}  // namespace kvx

// CUDA C++ to PTX and a cubin, through the machine's own NVRTC.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <optional>
#include <string>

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

// Opens the file that KVX_NVRTC names, or else NVRTC 13 or 12 by the loader's search. `target` is
// "sm_90" or the like. May be called from several threads.
llvm::Expected<CudaImage> compileCuda(const std::string& source, llvm::StringRef target);

// "13.0"
llvm::Expected<std::string> nvrtcVersionText();

}  // namespace kvx

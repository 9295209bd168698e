// What a kind of device can do.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <cstdint>
#include <string>

namespace kvx {

enum class Backend : std::uint8_t { Cuda, Vulkan };
enum class PageCopy : std::uint8_t { None, Async, Bulk };

struct Target {
  std::string name;
  Backend backend = Backend::Cuda;
  // With tensor cores a warp is 32 lanes in step. Without, nothing is assumed of subgroups.
  bool tensorCores = false;
  PageCopy pageCopy = PageCopy::None;
  int sharedPerBlock = 0;
  int sharedPerUnit = 0;  // for a compute unit's blocks, each taking 1 KiB more; 0 if unknown
};

// "sm_90" or "vulkan"; the error lists the valid names.
llvm::Expected<Target> findTarget(llvm::StringRef name);

}  // namespace kvx

// What a kind of device can do.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <cstdint>
#include <string>
#include <vector>

#include "abi/vulkan/matrix_shapes.h"

namespace kvx {

enum class Backend : std::uint8_t { Cuda, Vulkan };
// With matrices a warp is 32 lanes in step. Otherwise nothing is assumed of subgroups.
enum class Multiply : std::uint8_t { Floats, PackedHalves, Matrices };
enum class PageCopy : std::uint8_t { None, Async, Bulk };

struct Target {
  std::string name;
  Backend backend = Backend::Cuda;
  Multiply multiply = Multiply::Floats;
  PageCopy pageCopy = PageCopy::None;
  int sharedPerBlock = 0;
  int sharedPerUnit = 0;  // for a compute unit's blocks, each taking 1 KiB more; 0 if unknown
  int threadsPerBlock = 1024;
  bool hasRoundEven = true;
  runtime::vulkan::MatrixShape f16Matrix{}, bf16Matrix{};  // only for cooperative matrices

  // Vulkan's drivers share little more than one block's limit among a compute unit's blocks.
  [[nodiscard]] bool sparesShared() const { return backend == Backend::Vulkan; }
  [[nodiscard]] bool tensorCores() const { return multiply == Multiply::Matrices; }
};

// Such as "sm_90" or "vulkan-packed"; the error lists the valid names.
llvm::Expected<Target> findTarget(llvm::StringRef name);

// "vulkan" stands for all of Vulkan's targets, the portable one first; any other name for itself.
std::vector<std::string> expandTargetName(llvm::StringRef name);

}  // namespace kvx

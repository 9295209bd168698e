// What a kind of device can do.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "abi/vulkan/matrix_shapes.h"
#include "abi/vulkan/paths.h"

namespace kvx {

enum class Backend : std::uint8_t { Cuda, Vulkan };
// How a page gets to shared memory: not at all, in a small copy by each lane, or in one copy.
enum class PageCopy : std::uint8_t { None, Async, Bulk };

// The kernels' source is written for warps of this many threads, whatever a device's subgroups.
inline constexpr int kLanes = 32;
inline constexpr int kWarpgroupWarps = 4;

// Each ability is stated by itself, since devices have them in different combinations.
struct Target {
  std::string name;
  Backend backend = Backend::Cuda;

  // A size of 32 is required of the driver for every kernel, and another only for steps. With 0,
  // the driver chooses.
  int subgroupSize = 0;
  bool hasShuffles = false;   // and votes, within a subgroup
  bool hasBlockVote = false;  // a barrier that also tells whether any thread's condition holds
  std::optional<vulkan::MatrixShape> f16Matrix, bf16Matrix;
  // Of matrices whose elements lie in unknown lanes, and so go through shared memory.
  std::optional<vulkan::TileShape> opaqueMatrix;
  bool hasWarpgroups = false;  // four warps can multiply together, from shared memory
  PageCopy pageCopy = PageCopy::None;
  // What a thread block wrote before a barrier is released by one thread's atomic after it.
  bool hasMemoryModel = false;
  // A thread block that has started goes on running, so another may wait for it.
  bool keepsBlocksRunning = false;
  bool discardsLines = false;        // of its cache, which are then not written back to memory
  bool hasByteInstructions = false;  // permutes two words, and takes their dot product
  bool hasBf16Arithmetic = false;
  bool widensE4M3 = false;    // converts two bytes of FP8 to a pair of fp16
  bool widensHalves = false;  // converts pairs of fp16 to floats, subnormals too
  // A multiply-add is rounded once, and 2 to the power of minus infinity is 0.
  bool hasIeeeArithmetic = false;
  bool hasRoundEven = true;
  bool unrolls = false;  // loops, to have many loads in flight; elsewhere that only slows compiling

  int sharedPerBlock = 0;
  // For all of a compute unit's thread blocks, each of which takes 1 KiB more; 0 if unknown.
  int sharedPerUnit = 0;
  // A compute unit's thread blocks together get little more shared memory than one may have.
  bool sparesShared = false;
  int threadsPerBlock = 1024;

  // Only then can a warp synchronize by itself.
  [[nodiscard]] bool warpIsSubgroup() const { return subgroupSize == kLanes; }
  [[nodiscard]] bool shufflesInWarp() const { return warpIsSubgroup() && hasShuffles; }
  // Whether a lane's registers can be handed to the matrix unit as they are, as to mma.sync.
  [[nodiscard]] bool hasMma() const { return shufflesInWarp() && f16Matrix && f16Matrix->lanes; }
};

// Such as "sm_90" or "vulkan-packed"; the error lists the valid names.
llvm::Expected<Target> findTarget(llvm::StringRef name);

// "vulkan" stands for each of Vulkan's paths, the portable one first, and "vulkan-cooperative" for
// that path on AMD's and Intel's GPUs. Any other name stands for itself.
std::vector<std::string> expandTargetName(llvm::StringRef name);

}  // namespace kvx

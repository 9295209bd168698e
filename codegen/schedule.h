// How a kernel's work is laid on the device. A schedule never changes what is stored.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <cstdint>
#include <string>

namespace kvx {

// The kernels that have schedules.
enum class Scheduled : std::uint8_t { Step, Append, Score };

struct Schedule {
  int warps = 1;    // in a block
  int stages = 0;   // pages that each warp asks for ahead; 0 reads each when it is needed
  int queries = 4;  // (token, query head) pairs served by one pass over the cache
  int blocks = 1;   // resident on each compute unit; streams are split to fill them
  int rows = 0;     // that a warp of the score kernel holds
  Scheduled kernel = Scheduled::Step;

  // "warps=8,stages=2,queries=4,blocks=2", "append:warps=4,blocks=5" or
  // "score:warps=6,rows=32,blocks=2"
  [[nodiscard]] std::string text() const;
  static llvm::Expected<Schedule> parse(llvm::StringRef text);
  bool operator==(const Schedule&) const = default;
};

// The registers that each thread may use on a GPU with tensor cores.
int registerBudget(const Schedule& schedule);

inline constexpr int kMostBlocksPerUnit = 32;

}  // namespace kvx

// How a kernel's work is laid on the device, and its text. A schedule never changes what is stored.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "abi/kernel_roles.h"

namespace kvx {

inline constexpr std::array kScheduledRoles{Role::Step, Role::Append, Role::Score};
inline constexpr int kMostBlocksPerUnit = 32;

// How a step multiplies. Only a target with matrix units has a choice.
enum class Method : std::uint8_t {
  Codes,      // the codes as they are stored, with the scales in the queries and the probabilities
  Registers,  // each warp decodes its own pages into its registers
  Shared,  // a thread block decodes each page into shared memory, and its warps divide the queries
  Wgmma,   // the same, with Hopper's instruction for four warps at a time
  Channels,     // a thread block takes each page, and its warps divide the channels
  Cooperative,  // a thread block decodes each page into shared memory, for any cooperative matrices
  Plain         // with FMAs, as on a target with no matrix unit
};

struct Schedule {
  int warps = 1;    // in a thread block
  int stages = 0;   // copies of pages that are on their way; 0 reads each page when it is needed
  int queries = 4;  // (token, query head) pairs served by one pass over the cache
  int blocks = 1;   // thread blocks resident on each compute unit; work is split to fill them
  int rows = 0;     // that a warp of the score kernel holds
  Role kernel = Role::Step;
  Method method = Method::Codes;

  [[nodiscard]] bool hasProducers() const {
    return method == Method::Shared || method == Method::Wgmma;
  }
  [[nodiscard]] bool sharesPages() const {
    return hasProducers() || method == Method::Channels || method == Method::Cooperative;
  }

  // "warps=8,stages=2,queries=4,blocks=2", "warps=8,stages=3,queries=128,blocks=1,method=wgmma",
  // "append:warps=4,blocks=5" or "score:warps=6,rows=32,blocks=2"
  [[nodiscard]] std::string text() const;
  // Becomes the schedule of that text. Returns what is wrong with the text, if anything.
  [[nodiscard]] std::optional<std::string> read(std::string_view text);
  bool operator==(const Schedule&) const = default;
};

// The name of a schedule's kernel. It needs no valid schedule, since a tuning database may hold
// those of a later version.
std::string_view kernelOfSchedule(std::string_view text);

// The registers that each thread may use on an NVIDIA GPU.
int registerBudget(const Schedule& schedule);

}  // namespace kvx

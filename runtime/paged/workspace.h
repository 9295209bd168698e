// Where a plan's lists and scratch lie in the workspace that an engine provides.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "abi/paged_abi.h"

namespace kvx::runtime {

// A batch's steps are attended to by one kernel, or by one for short steps and one for long.
enum List : std::uint8_t { kWrites, kSteps, kLongSteps };

// Offsets, for the arguments of the same names in kvx_abi_plan_args.
struct Workspace {
  struct Limits {
    std::uint32_t requests, kvHeads, grid;
    std::array<std::uint32_t, 3> jobs;  // by list
    std::uint64_t partialBytes;         // of all a grid's thread blocks
  };

  explicit Workspace(const Limits& limits) : mostJobs(limits.jobs) {
    const auto take = [&](std::uint64_t size) {
      return std::exchange(bytes, bytes + roundUp(size, kAlignment));
    };
    constants = take(sizeof(kvx_abi_constants));
    counters = take(8ULL * limits.grid);
    arrivals = take(4ULL * limits.requests * limits.kvHeads);
    scratch = take(8ULL * (limits.requests + std::ranges::max(limits.jobs)));
    for (const List list : {kWrites, kSteps, kLongSteps}) {
      items.at(list) = take(sizeof(kvx_abi_item) * (limits.grid + limits.jobs.at(list)));
    }
    partials = take(2 * limits.partialBytes);
  }

  static constexpr std::uint32_t kAlignment = 128;

  std::array<std::uint32_t, 3> mostJobs;
  std::array<std::uint64_t, 3> items{};
  std::uint64_t constants = 0, counters = 0, arrivals = 0, scratch = 0, partials = 0;
  std::uint64_t bytes = 0;
};

}  // namespace kvx::runtime

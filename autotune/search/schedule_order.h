// The cost model: which schedules are worth trying for a step, and in what order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "abi/schedule.h"

namespace kvx::autotune {

// The (token, query head) pairs that one pass over the cache serves.
inline uint32_t tileOf(std::string_view schedule) {
  Schedule parsed;
  return parsed.read(schedule) ? 1 : std::max(parsed.queries, 1);
}

// A step is bound by its passes over the cache, and a wider tile only makes a pass dearer. So the
// fewest passes come first, and a tile is left out if a narrower one takes no more. Among equals
// the compiler's order stays, which goes by occupancy and the bytes in flight.
inline std::vector<std::string> likelySchedules(const std::vector<std::string>& schedules,
                                                uint32_t queriesOfKvHead) {
  const auto passes = [&](const std::string& schedule) {
    return (queriesOfKvHead + tileOf(schedule) - 1) / tileOf(schedule);
  };
  std::vector<std::string> likely = schedules;
  std::erase_if(likely, [&](const std::string& schedule) {
    return std::ranges::any_of(schedules, [&](const std::string& other) {
      return tileOf(other) < tileOf(schedule) && passes(other) <= passes(schedule);
    });
  });
  std::ranges::stable_sort(likely, {}, passes);
  return likely;
}

}  // namespace kvx::autotune

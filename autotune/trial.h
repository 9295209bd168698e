// What a search tries, and what comes of it.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace kvx::autotune {

// A kernel in a scratch library.
struct Candidate {
  std::string schedule;
  std::string content;
  std::string shape;
  std::filesystem::path library;
  uint64_t localBytes = 0;  // spills included; 0 where the target won't say
};

struct Trial {
  std::string schedule;
  std::string content;
  bool isFinal = false;  // timed in full, in turn with the other finalists
  std::optional<std::string> rejection;
  double stepUs = 0;
  double spread = 0;
  double readOnlyUs = 0;  // 0 if it was not timed beside this trial
  double seconds = 0;     // into the run
};

// Trials can be compared if all this is the same.
struct SearchKey {
  std::string name, device, driver, target, shape;
  uint32_t kvHeads = 0, tokens = 0, batch = 0, context = 0;
  uint32_t steps = 0, replays = 0;
  uint64_t rotateBytes = 0;
  bool exhaustive = false;
  std::string kernel = "step";

  auto operator<=>(const SearchKey&) const = default;
};

}  // namespace kvx::autotune

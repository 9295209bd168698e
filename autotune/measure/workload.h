// What a step is measured on: a batch of sequences, and how long they are.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvx::autotune {

struct Workload {
  static constexpr uint32_t kMaxBatch = 1 << 16;
  static constexpr uint32_t kMaxContext = 1 << 24;
  static constexpr uint32_t kMaxTokens = 1 << 12;

  uint32_t batch = 1;
  uint32_t context = 1;  // the mean length
  uint32_t tokens = 1;   // per sequence and step
  bool ragged = false;   // the longest sequence is a hundred times the shortest
  // Under a policy the lengths are the tokens kept, unless they are prompts for the spec's budget.
  bool isPrompt = false;
  // The sequences began to decode at different steps, so a policy repacks them in different steps.
  bool isStaggered = false;

  bool operator==(const Workload&) const = default;

  // "32x8192". Throws std::invalid_argument.
  static Workload parse(std::string_view text);
  [[nodiscard]] std::string text() const;

  [[nodiscard]] uint64_t totalContext() const { return uint64_t{batch} * context; }
  // They add up to totalContext(). Throws std::invalid_argument if one would pass kMaxContext.
  [[nodiscard]] std::vector<uint32_t> lengths() const;
};

}  // namespace kvx::autotune

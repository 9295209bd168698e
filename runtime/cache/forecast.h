// What the host expects one sequence's planned steps to read and to store.
#pragma once

#include <optional>

#include "runtime/cache/layers.h"

namespace kvx::runtime {

// `count` steps of `tokens` each, for a sequence that starts with `length` tokens.
struct Steps {
  std::uint32_t length = 0;
  std::uint32_t tokens = 0;
  std::uint32_t count = 0;

  [[nodiscard]] std::uint32_t end() const { return length + tokens * count; }
};

// Without a policy a forecast is exact. With one, only the device knows which tokens are left, so a
// forecast is an estimate for balancing the work and a bound on what is stored.
class Forecast {
 public:
  explicit Forecast(const Steps& steps) : steps_(steps) {}
  // `retention` is as it will be before the first step.
  Forecast(const Steps& steps, const CachePolicy& policy, Retention retention);

  [[nodiscard]] const Steps& steps() const { return steps_; }
  [[nodiscard]] const Retention& retention() const { return retention_.value(); }

  // The work of a class's step kernel, and the work of its append kernel.
  [[nodiscard]] SequenceWork attended(std::size_t layerClass) const;
  [[nodiscard]] SequenceWork stored(std::size_t layerClass) const;
  // Whether the score kernel can have anything to do.
  [[nodiscard]] bool needsScores(Action action) const;
  // The bytes that all the steps together read from one head stream of the layer.
  [[nodiscard]] double bytesRead(const Layer& layer, const ClassLayout& layout) const;

 private:
  Steps steps_;
  const CachePolicy* policy_ = nullptr;
  std::optional<Retention> retention_;
  std::vector<std::uint32_t> middleSlots_;  // for each class, halfway through the steps
};

}  // namespace kvx::runtime

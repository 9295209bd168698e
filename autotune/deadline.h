// A time limit that long work checks as it goes.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>
#include <stdexcept>

#include "support/interruption.h"

namespace kvx::autotune {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

struct OutOfTime : std::runtime_error {
  OutOfTime() : runtime_error("out of time") {}
};

class Deadline {
 public:
  static constexpr double kNever = std::numeric_limits<double>::infinity();

  explicit Deadline(double seconds = kNever) : seconds_(seconds) {}

  [[nodiscard]] bool exists() const { return seconds_ != kNever; }
  [[nodiscard]] double elapsed() const { return clock_.seconds(); }
  [[nodiscard]] double left() const { return std::max(0.0, seconds_ - elapsed()); }
  void bringForward(double seconds) { seconds_ -= seconds; }
  // Throws OutOfTime or Interrupted.
  void check() const {
    checkInterruption();
    if (left() == 0) throw OutOfTime();
  }

 private:
  double seconds_;
  Stopwatch clock_;
};

}  // namespace kvx::autotune

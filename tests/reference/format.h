// Number formats as closures: value = scale * level(code) + offset.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/reference/numbers.h"

namespace kvx::reference {

enum class Levels : std::uint8_t { Uniform, Centered, E4M3, E5M2, Table, Symmetric, E2M1 };

// What a format may know of a group.
struct Group {
  float min = 0, max = 0;
  float peak = 0;  // the first value of largest magnitude
  int bits = 0;
  Type model = Type::F16;
  Matrix values;  // a row for each token

  [[nodiscard]] float top() const { return static_cast<float>((1 << bits) - 1); }
  [[nodiscard]] float center() const { return static_cast<float>(1 << (bits - 1)); }
  // In fp32: each 16 channels of a token, then the token's totals, and then the tokens.
  [[nodiscard]] float sum(const std::function<float(float x)>& term) const;
};

struct Parameters {
  float scale = 1, offset = 0;
};

struct Format {
  std::string name;
  std::string definition;  // as a kvx.format; empty if kvx ships it
  Levels levels = Levels::Uniform;
  std::vector<float> table;
  bool tiesUp = false;
  std::optional<Type> scaleType, offsetType;           // absent: the model's
  std::function<Parameters(const Group&)> parameters;  // may be empty
  // A code for uniform and centered levels, and otherwise the level wanted.
  std::function<float(float x, const Parameters& unrounded, const Group&)> encode;
  // What is stored in place of the parameters, given each value's level. It may be empty.
  using LevelOf = std::function<float(float x)>;
  std::function<Parameters(const Parameters&, const Group&, const LevelOf&)> refit;
};

float nearestLevel(const Format& format, const Group& group, float wanted);

// A format at work on one group.
class Quantizer {
 public:
  Quantizer(const Format& format, const Group& group);

  [[nodiscard]] float levelOf(float x) const;
  // fp32 arithmetic may round the product, or fuse it with the sum.
  [[nodiscard]] float valueOf(float level, bool fused = false) const;
  [[nodiscard]] float decode(float x) const { return valueOf(levelOf(x)); }
  // The next level up (+1) or down (-1); the same one if there is none.
  [[nodiscard]] float neighbour(float level, int direction) const;

 private:
  const Format& format_;
  Group group_;
  Parameters unrounded_, stored_;
};

}  // namespace kvx::reference

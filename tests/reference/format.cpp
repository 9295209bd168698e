#include "tests/reference/format.h"

#include <algorithm>
#include <cmath>

namespace kvx::reference {
namespace {

// An FP8's finite values in ascending order, zero once.
std::vector<float> fp8Levels(int fractionBits, int bias, int finiteCodes) {
  std::vector<float> levels = {0};
  for (int code = 1; code < finiteCodes; ++code) {
    const int exponent = code >> fractionBits, fraction = code % (1 << fractionBits);
    const int digits = exponent ? fraction + (1 << fractionBits) : fraction;
    const auto value =
        static_cast<float>(std::ldexp(digits, std::max(exponent, 1) - bias - fractionBits));
    levels.insert(levels.begin(), -value);
    levels.push_back(value);
  }
  return levels;
}

// Null for levels that are whole numbers.
const std::vector<float>* listedLevels(const Format& format) {
  static const std::vector<float> kE4M3 = fp8Levels(3, 7, 127), kE5M2 = fp8Levels(2, 15, 124);
  switch (format.levels) {
    case Levels::E4M3: return &kE4M3;
    case Levels::E5M2: return &kE5M2;
    case Levels::Table: return &format.table;
    default: return nullptr;
  }
}

float nearest(const std::vector<float>& levels, double wanted, bool tiesToEven) {
  const auto above = std::ranges::lower_bound(levels, wanted);
  if (above == levels.begin()) return levels.front();
  if (above == levels.end()) return levels.back();
  const double middle = (double{above[-1]} + *above) / 2;
  const bool aboveIsEven = (above - levels.begin() - std::ssize(levels) / 2) % 2 == 0;
  return wanted > middle || (wanted == middle && tiesToEven && aboveIsEven) ? *above : above[-1];
}

float lowestWholeLevel(const Format& format, const Group& group) {
  return format.levels == Levels::Centered ? -group.center() : 0;
}

}  // namespace

Quantizer::Quantizer(const Format& format, const Group& group) : format_(format), group_(group) {
  if (!format.parameters) return;
  unrounded_ = format.parameters(group);
  stored_ = {saturateTo(format.scaleType.value_or(group.model), unrounded_.scale),
             saturateTo(format.offsetType.value_or(group.model), unrounded_.offset)};
}

float Quantizer::levelOf(float x) const {
  float wanted = format_.encode(x, unrounded_, group_);
  if (std::isnan(wanted)) wanted = 0;
  if (const auto* levels = listedLevels(format_)) {
    return nearest(*levels, wanted, format_.levels != Levels::Table);
  }
  return std::trunc(std::clamp(wanted, 0.0F, group_.top())) + lowestWholeLevel(format_, group_);
}

float Quantizer::valueOf(float level, bool fused) const {
  return fused ? std::fma(stored_.scale, level, stored_.offset)
               : stored_.scale * level + stored_.offset;
}

float Quantizer::neighbour(float level, int direction) const {
  if (const auto* levels = listedLevels(format_)) {
    const auto index = std::ranges::lower_bound(*levels, level) - levels->begin() + direction;
    return (*levels)[std::clamp<std::ptrdiff_t>(index, 0, std::ssize(*levels) - 1)];
  }
  const float lowest = lowestWholeLevel(format_, group_);
  return std::clamp(level + static_cast<float>(direction), lowest, lowest + group_.top());
}

}  // namespace kvx::reference

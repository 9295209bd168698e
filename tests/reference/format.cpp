#include "tests/reference/format.h"

#include <algorithm>
#include <cmath>

namespace kvx::reference {
namespace {

// A small float's finite values in ascending order, zero once.
std::vector<float> smallFloats(int fractionBits, int bias, int finiteCodes) {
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

// Null for levels that are evenly spaced.
const std::vector<float>* listedLevels(const Format& format) {
  static const std::vector<float> kE4M3 = smallFloats(3, 7, 127), kE5M2 = smallFloats(2, 15, 124),
                                  kE2M1 = smallFloats(1, 1, 8);
  switch (format.levels) {
    case Levels::E4M3: return &kE4M3;
    case Levels::E5M2: return &kE5M2;
    case Levels::E2M1: return &kE2M1;
    case Levels::Table: return &format.table;
    default: return nullptr;
  }
}

float nearest(const std::vector<float>& levels, double wanted, const Format& format) {
  const auto above = std::ranges::lower_bound(levels, wanted);
  if (above == levels.begin()) return levels.front();
  if (above == levels.end()) return levels.back();
  const double middle = (double{above[-1]} + *above) / 2;
  const bool aboveIsEven = (above - levels.begin() - std::ssize(levels) / 2) % 2 == 0;
  const bool tiesUp = format.levels == Levels::Table ? format.tiesUp : aboveIsEven;
  return wanted > middle || (wanted == middle && tiesUp) ? *above : above[-1];
}

float lowestEvenLevel(const Format& format, const Group& group) {
  if (format.levels == Levels::Symmetric) return -group.top() / 2;
  return format.levels == Levels::Centered ? -group.center() : 0;
}

}  // namespace

float Group::sum(const std::function<float(float)>& term) const {
  constexpr std::size_t kRun = 16;
  float total = 0;
  for (int token = 0; token < values.rows(); ++token) {
    float ofToken = 0;
    for (auto left = values[token]; !left.empty();
         left = left.subspan(std::min(kRun, left.size()))) {
      float ofRun = 0;
      for (const float x : left.first(std::min(kRun, left.size()))) ofRun += term(x);
      ofToken += ofRun;
    }
    total += ofToken;
  }
  return total;
}

float nearestLevel(const Format& format, const Group& group, float wanted) {
  if (std::isnan(wanted)) wanted = 0;
  if (const auto* levels = listedLevels(format)) return nearest(*levels, wanted, format);
  const float lowest = lowestEvenLevel(format, group);
  const float level =
      format.levels == Levels::Symmetric ? std::floor(wanted) + 0.5F : std::rint(wanted);
  return std::clamp(level, lowest, lowest + group.top());
}

Quantizer::Quantizer(const Format& format, const Group& group) : format_(format), group_(group) {
  if (!format.parameters) return;
  unrounded_ = format.parameters(group);
  const Parameters fitted =
      format.refit ? format.refit(unrounded_, group, [&](float x) { return levelOf(x); })
                   : unrounded_;
  stored_ = {saturateTo(format.scaleType.value_or(group.model), fitted.scale),
             saturateTo(format.offsetType.value_or(group.model), fitted.offset)};
}

float Quantizer::levelOf(float x) const {
  float wanted = format_.encode(x, unrounded_, group_);
  if (std::isnan(wanted)) wanted = 0;
  if (format_.levels != Levels::Uniform && format_.levels != Levels::Centered) {
    return nearestLevel(format_, group_, wanted);
  }
  return std::trunc(std::clamp(wanted, 0.0F, group_.top())) + lowestEvenLevel(format_, group_);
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
  const float lowest = lowestEvenLevel(format_, group_);
  return std::clamp(level + static_cast<float>(direction), lowest, lowest + group_.top());
}

}  // namespace kvx::reference

#include "tests/reference/numbers.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

namespace kvx::reference {
namespace {

struct Shape {
  const char* name;
  double epsilon;  // the spacing above 1
  float smallestNormal, largest;
};

const Shape& shapeOf(Type type) {
  static constexpr Shape kShapes[] = {{"f16", 0x1p-10, 0x1p-14F, 65504},
                                      {"bf16", 0x1p-7, FLT_MIN, 0x1.fep127F},
                                      {"f32", FLT_EPSILON, FLT_MIN, FLT_MAX},
                                      {"e4m3", 0x1p-3, 0x1p-6F, 448},
                                      {"e8m0", 1, FLT_MIN, 0x1p127F}};
  return kShapes[static_cast<int>(type)];
}

float powerOfTwoBelow(float x) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & 0x7f800000U);
}

}  // namespace

const char* nameOf(Type type) { return shapeOf(type).name; }

float roundTo(Type type, float x) {
  const Shape& shape = shapeOf(type);
  if (type == Type::E8M0) {
    const float size = std::clamp(std::abs(x), shape.smallestNormal, shape.largest);
    return powerOfTwoBelow(size) == size ? size : 2 * powerOfTwoBelow(size);
  }
  if (type == Type::E4M3) x = std::clamp(x, -shape.largest, shape.largest);
  if (!std::isfinite(x)) return x;
  const double spacing = std::max(powerOfTwoBelow(x), shape.smallestNormal) * shape.epsilon;
  const double rounded = std::rint(x / spacing) * spacing;
  return std::abs(rounded) > shape.largest ? std::copysign(INFINITY, x)
                                           : static_cast<float>(rounded);
}

float saturateTo(Type type, float x) {
  return std::clamp(roundTo(type, x), -shapeOf(type).largest, shapeOf(type).largest);
}

std::uint16_t toBits(Type type, float x) {
  if (type == Type::BF16) return std::bit_cast<std::uint32_t>(x) >> 16;
  return std::bit_cast<std::uint16_t>(static_cast<_Float16>(x));
}

float fromBits(Type type, std::uint16_t bits) {
  if (type == Type::BF16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  return std::bit_cast<_Float16>(bits);
}

}  // namespace kvx::reference

#include "support/float16.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kvx {
namespace {

uint16_t toHalf(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }
float fromHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

uint16_t toBfloat(float value) {
  if (std::isnan(value)) return 0x7fc0;  // rounding could carry its payload into the exponent
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
float fromBfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace

std::vector<uint16_t> narrow(std::span<const float> values, DLDataType type) {
  std::vector<uint16_t> result(values.size());
  std::ranges::transform(values, result.begin(), type.code == kDLBfloat ? toBfloat : toHalf);
  return result;
}

std::vector<float> widen(std::span<const uint16_t> values, DLDataType type) {
  std::vector<float> result(values.size());
  std::ranges::transform(values, result.begin(), type.code == kDLBfloat ? fromBfloat : fromHalf);
  return result;
}

const char* nameOfType(DLDataType type) { return type.code == kDLBfloat ? "bf16" : "f16"; }

}  // namespace kvx

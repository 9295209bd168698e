// Conversions between float and the two 16-bit types, rounding to nearest even.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <span>
#include <vector>

namespace kvx {

inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBfloat16{kDLBfloat, 16, 1};

// `type` is kFloat16 or kBfloat16.
std::vector<uint16_t> narrow(std::span<const float> values, DLDataType type);
std::vector<float> widen(std::span<const uint16_t> values, DLDataType type);
const char* nameOfType(DLDataType type);

}  // namespace kvx

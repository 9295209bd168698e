#pragma once

#include <concepts>
#include <type_traits>

namespace kvx {

template <std::unsigned_integral T>
constexpr T divideUp(T value, std::type_identity_t<T> divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <std::unsigned_integral T>
constexpr T roundUp(T value, std::type_identity_t<T> multiple) {
  return divideUp(value, multiple) * multiple;
}

// value - amount, or 0 if that is negative.
template <std::unsigned_integral T>
constexpr T excess(T value, std::type_identity_t<T> amount) {
  return value > amount ? value - amount : 0;
}

}  // namespace kvx

// A number as far as it can be known beforehand: a device's rounding may put it anywhere between
// two ends. Arithmetic on exact numbers is fp32's own, so that true ties stay ties.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

namespace kvx::reference {

struct Interval {
  double low = 0, high = 0;  // both or neither are NaN

  Interval() = default;
  Interval(double least, double most) : low(least), high(most) {}
  Interval(double exact) : low(exact), high(exact) {}

  [[nodiscard]] bool isExact() const { return !(low < high); }
  [[nodiscard]] bool isNan() const { return std::isnan(low); }
  [[nodiscard]] bool holds(double x) const {
    return isNan() ? std::isnan(x) : low <= x && x <= high;
  }
  [[nodiscard]] Interval widened(double relative, double absolute = 0) const {
    const double by = relative * std::max(std::abs(low), std::abs(high)) + absolute;
    return {low - by, high + by};
  }
  // After a few operations in fp32, in an unknown order.
  [[nodiscard]] Interval rounded() const { return widened(0x1p-21); }
};

inline Interval hull(Interval a, Interval b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

// For an operation whose extremes lie at the operands' ends.
template <class Operation>
Interval combine(Interval a, Interval b, Operation op) {
  if (a.isNan() || b.isNan()) return NAN;
  if (a.isExact() && b.isExact()) return op(static_cast<float>(a.low), static_cast<float>(b.low));
  const auto [least, most] =
      std::minmax({op(a.low, b.low), op(a.low, b.high), op(a.high, b.low), op(a.high, b.high)});
  return Interval(least, most).rounded();
}

inline Interval operator+(Interval a, Interval b) { return combine(a, b, std::plus()); }
inline Interval operator-(Interval a, Interval b) { return combine(a, b, std::minus()); }
inline Interval operator*(Interval a, Interval b) { return combine(a, b, std::multiplies()); }
// `b` is positive. Not every device's division is exactly rounded.
inline Interval operator/(Interval a, Interval b) {
  return combine(a, b, std::divides()).rounded();
}

// Each passes over a NaN.
inline Interval larger(Interval a, Interval b) {
  return {std::fmax(a.low, b.low), std::fmax(a.high, b.high)};
}
inline Interval smaller(Interval a, Interval b) {
  return {std::fmin(a.low, b.low), std::fmin(a.high, b.high)};
}

// a >= b ? yes : no
inline Interval ifAtLeast(Interval a, Interval b, Interval yes, Interval no) {
  if (a.low >= b.high) return yes;
  return a.high >= b.low ? hull(yes, no) : no;
}

// A number for each live token of a set.
using Column = std::vector<Interval>;

template <class Function, class... Columns>
Column each(Function function, const Column& first, const Columns&... others) {
  Column result(first.size());
  for (std::size_t i = 0; i < first.size(); ++i) result[i] = function(first[i], others[i]...);
  return result;
}

// Divided by the largest magnitude.
inline Column normalized(const Column& column) {
  Interval largest = 0;
  for (const Interval x : column) largest = larger(largest, larger(x, 0.0 - x));
  return each(
      [&](Interval x) {
        if (largest.high == 0) return Interval(0);
        return largest.low > 0 || x.isNan() ? x / largest : Interval(-1, 1).rounded();
      },
      column);
}

}  // namespace kvx::reference

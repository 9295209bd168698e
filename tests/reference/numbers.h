// The reference is written from the definition of a cache, and shares no code with kvx.
// This part has its numbers: narrow floats, and matrices of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kvx::reference {

enum class Type : std::uint8_t { F16, BF16, F32, E4M3, E8M0 };

const char* nameOf(Type type);
// To nearest even; too large a number becomes infinite. The types of one byte saturate, and E8M0
// takes the next power of two up from the magnitude.
float roundTo(Type type, float x);
// The same, but too large a number becomes the largest finite one.
float saturateTo(Type type, float x);

// For the 16-bit types; `x` is one of the type's values.
std::uint16_t toBits(Type type, float x);
float fromBits(Type type, std::uint16_t bits);

struct Matrix {
  int columns = 0;
  std::vector<float> cells;

  [[nodiscard]] int rows() const { return static_cast<int>(cells.size() / columns); }
  [[nodiscard]] std::span<const float> operator[](std::size_t row) const {
    return {cells.data() + row * columns, static_cast<std::size_t>(columns)};
  }
  void append(std::span<const float> rows) { cells.insert(cells.end(), rows.begin(), rows.end()); }
  void keepRows(std::size_t rows) { cells.resize(rows * columns); }
  bool operator==(const Matrix&) const = default;
};

}  // namespace kvx::reference

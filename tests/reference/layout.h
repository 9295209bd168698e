// How keys or values are stored, and what reading them back must give.
#pragma once

#include <memory>
#include <string>

#include "tests/reference/format.h"

namespace kvx::reference {

inline constexpr int kWholeRow = 0;

struct Residual {
  bool block = false;  // else sliding
  int tokens = 0;
};

// In each run of size * stride channels, those `stride` apart go through a Hadamard transform. A
// size that is no power of two is the whole row's, and stands for the powers of two that it adds up
// from.
struct Rotation {
  int size = 0, stride = 1;
  bool isSigned = false;
};

struct Layout {
  std::shared_ptr<const Format> format;  // null: stored as given
  int bits = 16;
  int groupTokens = 1, groupChannels = kWholeRow;
  Residual residual;
  Rotation rotation;
  int meanTokens = 0;
  int exactFirst = 0;
  std::vector<float> sharedMean;  // if given, it serves all tokens in place of their own means

  [[nodiscard]] int tokensTogether() const { return meanTokens ? meanTokens : groupTokens; }
};

// How many of a stream's `length` tokens are quantized.
int quantizedTokens(const Layout& layout, int length);

Matrix rotated(const Rotation& rotation, Matrix rows);
// Of the rotated tokens from `first`, as it is stored.
std::vector<float> meanOf(const Layout& layout, Type model, const Matrix& originals, int first);

enum class Division : std::uint8_t {
  Exact,
  Approximate,  // then one code in 10,000 may be one level off
};

// Row i of `decoded` claims to be row slots[i] of `originals`, of which the first `quantized` are
// whole groups and the rest exact. Says where it is not, or returns "". Only a rotation or an
// approximate division excuses any difference.
std::string findMismatch(const Layout& layout, Type model, const Matrix& originals, int quantized,
                         const Matrix& decoded, std::span<const int> slots, Division division);

// The same for the newest rows of a cache from which nothing was evicted.
std::string findMismatch(const Layout& layout, Type model, const Matrix& originals,
                         const Matrix& decoded, Division division);

}  // namespace kvx::reference

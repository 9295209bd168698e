// A lane's two strings of codes in some strips of a page; see page_layout.h. Words are loaded where
// they are first used, as widely as they lie.
#pragma once

#include <map>
#include <numeric>

#include "codegen/ir/machine.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

inline int inBothHalves(unsigned half) { return static_cast<int>(half * 0x10001U); }

class CodeStrings {
 public:
  // `first` is the lane's word that counts as word 0 of strip 0.
  CodeStrings(const TensorLayout& tensor, Address first, Access access)
      : tensor_(tensor), first_(first), access_(access), vectorWords_(tensor.vectorWords) {}

  // Words then count from the start of one slice of a strip, of which each has so many.
  void takeSlice(I32 index, int words) {
    vectorWords_ = std::gcd(words, tensor_.vectorWords);
    firstWord_ = index * words;
  }

  I32 word(int strip, int index) {
    const int first = index / vectorWords_ * vectorWords_;
    Words& vector = loaded_[{strip, first}];
    if (vector.empty()) {
      const I32 further =
          tensor_.wordByte<I32>(strip, 0, firstWord_ + first) - tensor_.wordByte(0, 0, 0);
      vector = loadWords(first_ + further, vectorWords_, access_);
    }
    return vector[index - first];
  }

  // `width` bits from `bit` of both strings, moved to bit `to` of each half. The bits of `flips`
  // are then inverted.
  I32 field(int strip, int bit, int width, int to, int flips = 0) {
    const int here = std::min(width, 16 - bit % 16);
    const I32 source = word(strip, bit / 16);
    const I32 moved = bit % 16 >= to ? source >> (bit % 16 - to) : source << (to - bit % 16);
    const int mask = inBothHalves(((1U << here) - 1) << to);
    const I32 part = flips == 0 ? moved & mask : andXor(moved, mask, flips);
    if (here == width) return part;
    const I32 rest = field(strip, bit + here, width - here, to + here);
    return flips == 0 ? part | rest : part ^ rest;
  }

  // Two small floats as a pair whose mantissas have `shift` more bits, and the same exponent
  // fields.
  I32 minifloats(int strip, int bit, int shift) {
    const int magnitude = tensor_.bits - 1;
    if (shift + magnitude == 15) return field(strip, bit, tensor_.bits, shift);
    if (const int at = bit % 8; at <= shift && shift + 2 * tensor_.bits <= 16) {
      // One multiplication makes a copy for the sign, and another for the magnitude.
      const int copies = (1 << (16 - tensor_.bits) | 1 << shift) >> at;
      return (field(strip, bit, tensor_.bits, at) * copies) &
             inBothHalves(0x8000U | ((1U << magnitude) - 1) << shift);
    }
    return field(strip, bit, magnitude, shift) | field(strip, bit + magnitude, 1, 15);
  }

  // The vectors so far, which a caller may replace with the same ones loaded earlier.
  std::map<std::pair<int, int>, Words>& loaded() { return loaded_; }

 private:
  const TensorLayout& tensor_;
  Address first_;
  Access access_;
  int vectorWords_;
  I32 firstWord_ = 0;
  std::map<std::pair<int, int>, Words> loaded_;
};

}  // namespace kvx::ir

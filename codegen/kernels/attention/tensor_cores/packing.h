// How a tile's queries fill the eight columns of mma's B operand.
//
// A product that is rounded to 16 bits needs a second term, for what rounding took. Four queries
// have a spare column each for it; eight fill the columns, and it takes a second mma. Either way a
// lane's results belong to query t of each quartet.
#pragma once

#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {

// A quartet is four of the tile's queries, one for each lane of a quad.
inline constexpr int kQuartet = 4;

class Packing {
 public:
  Packing(const Pass& pass, int queries)
      : quartets(queries / kQuartet),
        quartetsPerOperand(quartets % 2 == 0 ? 2 : 1),
        operands(quartets / quartetsPerOperand),
        dtype_(pass.layer.dtype),
        quad_(pass.team) {}

  // The query whose column of the B operand this lane supplies.
  [[nodiscard]] I32 queryFed(int operand) const {
    return quad_.g / 2 + (quad_.g % quartetsPerOperand + operand * quartetsPerOperand) * kQuartet;
  }
  // A lane that feeds the column of this lane's query of the quartet.
  [[nodiscard]] I32 feeder(int quartet) const { return quad_.t * 8 + columnOf(quartet) * 4; }
  [[nodiscard]] int operandOf(int quartet) const { return quartet / quartetsPerOperand; }
  [[nodiscard]] int columnOf(int quartet) const { return quartet % quartetsPerOperand; }

  // Whether a query's result lies in two columns, if its operand was `split` into terms.
  [[nodiscard]] bool spreads(bool split) const { return split && quartetsPerOperand == 1; }
  template <class Sums>
  [[nodiscard]] F32 result(const Sums& sums, int quartet, int rowHalf, bool split) const {
    const F32 first = sums[2 * rowHalf + columnOf(quartet)];
    return spreads(split) ? first + sums[2 * rowHalf + 1] : first;
  }

  // Terms of the B operand for two floats, and for the products of two pairs.
  [[nodiscard]] Words split(F32 low, F32 high) const {
    const I32 rounded = pack(dtype_, low, high);
    const I32 error =
        pack(dtype_, low - unpack(dtype_, rounded, 0), high - unpack(dtype_, rounded, 1));
    return spreads(true) ? Words{select(quad_.g % 2 == 1, error, rounded)} : Words{rounded, error};
  }
  [[nodiscard]] I32 roundedProduct(I32 pair, const ParameterPair& scales) const {
    if (scales.type == dtype_ || scales.isShort) {
      return pairProduct(dtype_, pair, termsOf(dtype_, scales)[0], false);
    }
    return pack(dtype_, unpack(dtype_, pair, 0) * scales[0], unpack(dtype_, pair, 1) * scales[1]);
  }
  [[nodiscard]] Words product(I32 pair, const ParameterPair& scales) const {
    if (scales.type != dtype_ && !scales.isShort) {
      return split(unpack(dtype_, pair, 0) * scales[0], unpack(dtype_, pair, 1) * scales[1]);
    }
    const I32 factors = termsOf(dtype_, scales)[0];
    const auto term = [&](Bool error) { return pairProduct(dtype_, pair, factors, error); };
    return spreads(true) ? Words{term(quad_.g % 2 == 1)} : Words{term(false), term(true)};
  }

  int quartets, quartetsPerOperand, operands;

 private:
  FloatType dtype_;
  Quad quad_;
};

}  // namespace kvx::ir

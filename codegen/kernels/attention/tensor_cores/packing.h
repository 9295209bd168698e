// How a tile's queries fill the eight columns of mma's small operand.
//
// A product that is rounded to 16 bits needs a second term, for what rounding took. Four queries
// have a spare column each for it; eight fill the columns, and it takes a second mma. Either way a
// lane's results belong to query t of each block of four.
#pragma once

#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {

inline constexpr int kQueriesPerBlock = 4;

class Packing {
 public:
  Packing(const Step& step, int queries)
      : blocks(queries / kQueriesPerBlock),
        blocksPerOperand(blocks % 2 == 0 ? 2 : 1),
        operands(blocks / blocksPerOperand),
        dtype_(step.layer.dtype),
        quad_(step.team) {}

  // Whose column this lane feeds.
  [[nodiscard]] I32 queryFed(int operand) const {
    return quad_.g / 2 +
           (quad_.g % blocksPerOperand + operand * blocksPerOperand) * kQueriesPerBlock;
  }
  // A lane that feeds the column of this lane's query of the block.
  [[nodiscard]] I32 feeder(int block) const { return quad_.t * 8 + columnOf(block) * 4; }
  [[nodiscard]] int operandOf(int block) const { return block / blocksPerOperand; }
  [[nodiscard]] int columnOf(int block) const { return block % blocksPerOperand; }

  // Whether a query's result lies in two columns, if its operand was `split` into terms.
  [[nodiscard]] bool spreads(bool split) const { return split && blocksPerOperand == 1; }
  template <class Sums>
  [[nodiscard]] F32 result(const Sums& sums, int block, int rowHalf, bool split) const {
    const F32 first = sums[2 * rowHalf + columnOf(block)];
    return spreads(split) ? first + sums[2 * rowHalf + 1] : first;
  }

  // Terms of the small operand for two floats, and for the products of two pairs.
  [[nodiscard]] Words split(F32 low, F32 high) const {
    const I32 rounded = pack(dtype_, low, high);
    const I32 error =
        pack(dtype_, low - unpack(dtype_, rounded, 0), high - unpack(dtype_, rounded, 1));
    return spreads(true) ? Words{select(quad_.g % 2 == 1, error, rounded)} : Words{rounded, error};
  }
  [[nodiscard]] Words product(I32 pair, const ParameterPair& scales) const {
    if (scales.type != dtype_) {
      return split(unpack(dtype_, pair, 0) * scales[0], unpack(dtype_, pair, 1) * scales[1]);
    }
    const auto term = [&](Bool error) { return pairProduct(dtype_, pair, scales.words[0], error); };
    return spreads(true) ? Words{term(quad_.g % 2 == 1)} : Words{term(false), term(true)};
  }

  int blocks, blocksPerOperand, operands;

 private:
  FloatType dtype_;
  Quad quad_;
};

}  // namespace kvx::ir

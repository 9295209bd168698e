// Logits on tensor cores: the keys are the large operand, and each query has two of the small
// operand's eight columns, for a rounded number and for what rounding took.
#pragma once

#include "codegen/kernels/tensor_cores/tiles.h"

namespace kvx::ir {

inline constexpr int kQueriesPerMma = 4;

// [block of four queries][tile][row half]: a lane has query t's logits for tokens g and g + 8.
using Logits = std::vector<std::vector<std::array<F32, 2>>>;

// The powers of two that put each query high in its type's range, for coded keys.
std::vector<I32> queryGains(const Step& step, const Queries& queries);

// The queries in registers, ready for keys of one kind.
class Scorer {
 public:
  // `gains` are used if the keys are coded.
  Scorer(const Step& step, const Queries& queries, bool coded, const std::vector<I32>& gains);

  [[nodiscard]] Logits score(Tiles& keys) const;

 private:
  struct Block {
    std::vector<F32> numbers;    // of query g / 2, two for each half tile of channels
    Words pairs;                 // the same as columns
    std::vector<F32> groupSums;  // of query t, over each group of channels
    I32 gain;                    // of query t
  };
  // Sums of one tile, apart for each exponent that its first rows have.
  using Sums = std::map<int, std::pair<int, Accumulator>>;

  [[nodiscard]] F32 total(const Accumulator& sums, int rowHalf, bool split) const;
  [[nodiscard]] F32 combine(const Sums& sums, int rowHalf, bool split) const;
  [[nodiscard]] I32 scaled(const Block& block, int half, const ParameterPair& scales) const;
  void multiply(Sums& sums, const std::vector<Fragment>& terms, int channelTile,
                const Columns& columns) const;
  [[nodiscard]] F32 logit(const Block& block, F32 codes, F32 offsets, int rowHalf) const;
  [[nodiscard]] std::vector<F32> offsetsByRun(Tiles& keys) const;
  void scoreByColumns(Tiles& keys, Logits& logits) const;
  void scoreByRows(Tiles& keys, Logits& logits) const;

  const Step& step_;
  TileKind kind_;
  Quad quad_;
  Bool oddColumn_;
  bool rotated_;  // and so no longer exact in 16 bits
  std::vector<Block> blocks_;
};

}  // namespace kvx::ir

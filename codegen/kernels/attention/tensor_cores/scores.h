// Logits on tensor cores: the keys are the large operand, and the queries the small one.
#pragma once

#include "codegen/kernels/attention/tensor_cores/packing.h"

namespace kvx::ir {

// [block of four queries][tile][row half]: a lane has query t's logits for tokens g and g + 8.
using Logits = std::vector<std::vector<std::array<F32, 2>>>;

// For each operand, the power of two that puts the query that this lane feeds high in its type's
// range, for coded keys.
std::vector<I32> queryGains(const Step& step, const Queries& queries);

// The queries in registers, ready for keys of one kind.
class Scorer {
 public:
  // `gains` are used if the keys are coded.
  Scorer(const Step& step, const Queries& queries, bool coded, const std::vector<I32>& gains);

  [[nodiscard]] Logits score(Tiles& keys) const;

 private:
  struct Operand {
    std::vector<F32> numbers;  // of the query fed, two for each half tile of channels
    std::vector<Words> pairs;  // the same, as terms
  };
  struct Block {
    std::vector<F32> groupSums;  // over each group of channels
    I32 gain;
  };
  // An operand's sums of one tile, apart for each exponent that its first rows have.
  using Sums = std::map<int, std::pair<int, Accumulator>>;

  void sumGroups();
  [[nodiscard]] F32 combine(const std::vector<Sums>& sums, int block, int rowHalf,
                            bool split) const;
  [[nodiscard]] Words scaled(const Operand& operand, int half, const ParameterPair& scales) const;
  [[nodiscard]] Accumulator& sumFor(Sums& sums, int channelTile) const;
  [[nodiscard]] F32 logit(int block, F32 codes, F32 offsets, int rowHalf) const;
  [[nodiscard]] std::vector<F32> offsetsByRun(Tiles& keys) const;
  void scoreByColumns(Tiles& keys, Logits& logits) const;
  void scoreByRows(Tiles& keys, Logits& logits) const;

  const Step& step_;
  TileKind kind_;
  Quad quad_;
  Packing packing_;
  bool rotated_;  // and so no longer exact in 16 bits
  std::vector<Operand> operands_;
  std::vector<Block> blocks_;
};

}  // namespace kvx::ir

// Logits on tensor cores: the keys are the A operand, and the queries are the B operand.
#pragma once

#include "codegen/kernels/attention/tensor_cores/packing.h"

namespace kvx::ir {

// [quartet][tile][row half]: a lane has query t's logits for tokens g and g + 8.
using Logits = std::vector<std::vector<std::array<F32, 2>>>;

// For each operand, the exponent of the largest channel of the query that this lane feeds.
std::vector<I32> queryExponents(const Pass& pass, const Queries& queries);

// The queries in registers, ready for keys of one kind.
class Scorer {
 public:
  // For coded keys, each query is scaled so that its largest channel is near 2^gain.
  Scorer(const Pass& pass, const Queries& queries, bool coded, const std::vector<I32>& exponents,
         I32 gain);

  // Multiplies the queries by a RunningGain's `factor`, and leaves the logits as they would have
  // been.
  void lowerGain(float factor);

  [[nodiscard]] Logits score(Tiles& keys) const;

 private:
  struct Operand {
    std::vector<Var<F32>> numbers;  // of the query fed, two for each half tile of channels
    std::vector<std::vector<Var<I32>>> pairs;  // the same, as terms

    [[nodiscard]] Words terms(int half) const { return {pairs[half].begin(), pairs[half].end()}; }
  };
  struct Quartet {
    std::vector<F32> groupSums;  // over each group of channels
    Var<I32> gain;               // of the query whose results this lane gets
    // These factors turn the sums of codes in either row half, and the sums of offsets, into
    // logits. They are kept so that the main loop does not compute them from the gain.
    std::array<Var<F32>, 2> codeFactors{0.0F, 0.0F};
    Var<F32> offsetFactor = 0.0F;
  };
  // One B operand's sums for one tile of tokens. Codes at different bits have different exponents,
  // so each exponent has a sum of its own, which is kept with its first tile of channels.
  using Sums = std::map<int, std::pair<int, Accumulator>>;

  void sumGroups();
  void setFactors();
  [[nodiscard]] F32 combine(const std::vector<Sums>& sums, int quartet, int rowHalf,
                            bool split) const;
  [[nodiscard]] Words scaled(const Operand& operand, int half, const ParameterPair& scales) const;
  [[nodiscard]] Accumulator& sumFor(Sums& sums, int channelTile) const;
  [[nodiscard]] F32 logit(int quartet, F32 codes, F32 offsets, int rowHalf) const;
  [[nodiscard]] std::vector<F32> offsetsByRun(Tiles& keys, Parameter which) const;
  void scoreByColumns(Tiles& keys, Logits& logits) const;
  void scoreByRows(Tiles& keys, Logits& logits) const;

  const Pass& pass_;
  TileKind kind_;
  Quad quad_;
  Packing packing_;
  bool rotated_;  // a rotated query is no longer exact in 16 bits
  std::vector<Operand> operands_;
  std::vector<Quartet> quartets_;
};

}  // namespace kvx::ir

// The online softmax on tensor cores: the values, transposed, are the A operand, and the weights
// are the B operand. A lane has query t's sums for rows g and g + 8 of each channel tile.
#pragma once

#include "codegen/kernels/attention/online_softmax.h"
#include "codegen/kernels/attention/tensor_cores/gain.h"
#include "codegen/kernels/attention/tensor_cores/scores.h"

namespace kvx::ir {

class WeightedSum {
 public:
  // Starts with exact values.
  WeightedSum(const Pass& pass, int queries);

  // Lowers the gain until these scales of values are safe.
  void makeRoomFor(const ScaleWords& scales);
  // Call this before each `add`. It raises the maxima, and makes room for any scales.
  void prepareFor(const Logits& logits, const ScaleWords& scales);
  [[nodiscard]] const RunningGain& gain() const { return gain_; }
  [[nodiscard]] F32 maximum(int quartet) const { return softmaxes_[quartet].maximum; }
  void add(const Logits& logits, Tiles& values);
  // Moves the offsets' and the weights' sums out of the tensor cores' accumulators. Tensor cores
  // truncate as they add, so the sums of codes and of offsets must cancel before they grow large.
  void fold();

  // `scratch` is used only to rotate.
  void switchToCodedValues(const Rows& scratch);
  void write(const Rows& partial);

 private:
  using Sums = std::array<Var<F32>, 4>;
  struct Operand {
    std::vector<Sums> output;  // by channel tile
    std::vector<Sums> side;  // rows for the groups' offsets, eight at a time, then for the weights
  };

  [[nodiscard]] TileKind kind() const;
  [[nodiscard]] int offsetHalves() const;
  [[nodiscard]] I32 exponent(int channelTile, int rowHalf) const;
  [[nodiscard]] I32 channel(int channelTile, int rowHalf) const;
  [[nodiscard]] bool isSplit() const;
  Var<F32>& output(int quartet, int channelTile, int rowHalf);
  Var<F32>& side(int quartet, int half);
  [[nodiscard]] F32 plain(int quartet, int channelTile, int rowHalf) const;
  void eachOutput(
      llvm::function_ref<void(int quartet, I32 query, int channelTile, int rowHalf)> body);
  [[nodiscard]] std::vector<Columns> weights(const Logits& logits, int tile) const;
  void addSideRows(Tiles& values, int tile, const std::vector<Columns>& weights);
  void addCentreRow(Operand& operand, int group, const Columns& products);
  void addByColumns(const Logits& logits, Tiles& values);
  void addMeans(const Logits& logits, Tiles& values);
  // Adds a number that carries only the gain to an output, which is a sum of codes.
  void addToOutput(int quartet, int channelTile, int rowHalf, F32 number);
  void addByRows(const Logits& logits, Tiles& values);

  const Pass& pass_;
  Quad quad_;
  Packing packing_;
  bool coded_ = false;
  RunningGain gain_;                      // of the weights
  std::vector<OnlineSoftmax> softmaxes_;  // by quartet
  std::vector<Operand> operands_;
};

}  // namespace kvx::ir

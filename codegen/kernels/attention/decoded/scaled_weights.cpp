#include "codegen/kernels/attention/decoded/scaled_weights.h"

namespace kvx::ir {

void addByScaledWeights(const RowFragments& weights, DecodedTiles& values, RowSoftmax& softmax) {
  const TensorLayout& tensor = values.tensor;
  const Decoding& decoding = values.decoding();
  const int offsetTiles = decoding.alternates ? roundUp(tensor.channelGroups, 4) / 4 : 0;
  RowSums sums = softmax.output();
  RowSums offsets(weights.size(), std::vector(offsetTiles, zeros()));
  for (int tile = 0; tile < values.count; ++tile) {
    for (int i = 0; i < offsetTiles; ++i) {
      const Columns columns = values.offsetColumns(tile, 4 * i);
      for (const auto [row, ofQueries] : llvm::zip(offsets, weights)) {
        row[i] = mma(decoding.type, ofQueries[tile], columns, row[i]);
      }
    }
    for (int c = 0; c < tensor.channelTiles; ++c) {
      const Fragment codes = values.codes(tile, c);
      const Columns scales = values.scales(tile, c);
      for (const auto [row, ofQueries] : llvm::zip(sums, weights)) {
        Fragment scaled = ofQueries[tile];
        for (int i = 0; i < 4; ++i) {
          scaled[i] = pairProduct(decoding.type, scaled[i], scales[i / 2], false);
        }
        addProducts(decoding.type, scaled, codes, &row[2UL * c]);
      }
    }
  }
  softmax.setOutput(sums);
  const int largestLevel = (1 << tensor.bits) - 1 - decoding.centre;
  softmax.addOffsets(offsets, {values.hasOffsets() ? 1.0F : static_cast<float>(-decoding.centre),
                               static_cast<float>(-largestLevel)});
}

}  // namespace kvx::ir

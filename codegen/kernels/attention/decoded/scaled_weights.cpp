#include "codegen/kernels/attention/decoded/scaled_weights.h"

namespace kvx::ir {

void addByScaledWeights(const RowFragments& weights, DecodedTiles& values, RowSoftmax& softmax) {
  const TensorLayout& tensor = values.tensor;
  const Decoding& decoding = values.decoding();
  const int offsetTiles = decoding.alternates ? roundUp(tensor.channelGroups, 4) / 4 : 0;
  const float largestCode = static_cast<float>((1 << tensor.bits) - 1);
  const float largestLevel = largestCode - decoding.centre;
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
      const auto scaled = [&](Fragment fragment, bool error) {
        for (int i = 0; i < 4; ++i) {
          fragment[i] = pairProduct(decoding.type, fragment[i], scales[i / 2], error);
        }
        return fragment;
      };
      for (const auto [row, ofQueries] : llvm::zip(sums, weights)) {
        addProducts(decoding.type, scaled(ofQueries[tile], false), codes, &row[2UL * c]);
      }
      if (!decoding.mendsRounding || c * kTile % tensor.groupChannels != 0) continue;
      // It goes into the group's second column, which is later multiplied by -largestLevel.
      const int group = c * kTile / tensor.groupChannels;
      const F32 middle = -largestCode / 2 / largestLevel;
      const I32 column =
          select(values.quad().g == group % 4 * 2 + 1, pack(decoding.type, middle, middle), I32(0));
      for (const auto [row, ofQueries] : llvm::zip(offsets, weights)) {
        row[group / 4] =
            mma(decoding.type, scaled(ofQueries[tile], true), {column, column}, row[group / 4]);
      }
    }
  }
  softmax.setOutput(sums);
  softmax.addOffsets(offsets, {values.hasOffsets() ? 1.0F : -decoding.centre, -largestLevel});
}

}  // namespace kvx::ir

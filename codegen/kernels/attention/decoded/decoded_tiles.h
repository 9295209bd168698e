// A few tiles of 16 tokens of a page, decoded to 16-bit numbers in the lanes' registers.
#pragma once

#include "codegen/kernels/attention/decoded/decoding.h"
#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {

// A page, and what PageParameters made of it.
struct PreparedPage {
  Address page, prepared;
};

class DecodedTiles : private Tiles {
 public:
  DecodedTiles(const Pass& pass, const Decoding& decoding, Side side, int count,
               const PreparedPage& from, I32 firstToken, Address levelTable);
  // Tiles of exact rows, which stay as they are.
  DecodedTiles(const Pass& pass, Side side, int count);

  using Tiles::coded, Tiles::count, Tiles::hasOffsets, Tiles::loadEarly, Tiles::quad,
      Tiles::restrict, Tiles::takeSlice, Tiles::tensor;
  [[nodiscard]] const Decoding& decoding() const { return decoding_; }

  // Starts the loads that `terms` will need.
  void loadEarly(int tile, int channelTile);
  // Fragments that sum to the numbers. For keys the rows are tokens, and for values channels. Keys
  // that scale their logits give their codes.
  std::vector<Fragment> terms(int tile, int channelTile, I32 gain);

  // Values whose scales go into the weights are used through these instead.
  Fragment codes(int tile, int channelTile);
  Columns scales(int tile, int channelTile);
  // Two columns for each of four groups: its offsets, or else the scales of the even tokens; and
  // the scales of the odd tokens.
  [[nodiscard]] Columns offsetColumns(int tile, int firstGroup) const;

 private:
  // These are for register `index` of a fragment, and give its terms.
  Words inPairs(int tile, int channelTile, int index);
  Words inFloats(int tile, int channelTile, int index, I32 gain);
  ParameterPair parameter(Parameter which, int tile, int channelTile, int index);

  Decoding decoding_;
  I32 firstToken_;
  Address prepared_;
  AOperand levels_{};
  std::map<std::tuple<Parameter, int, int>, std::vector<ParameterPair>> loaded_;
};

}  // namespace kvx::ir

#include "codegen/kernels/attention/decoded/channel_slices.h"

#include "codegen/kernels/shared_layout.h"

namespace kvx {

ChannelSlices::ChannelSlices(const LayerSpec& layer, const Schedule& schedule) : scored{kKeys} {
  const PageLayout layout(layer);
  if (layer.isLatent) {
    scored.push_back(kValues);
    scoresLatentExactly =
        layer.dtype == FloatType::F16 || Decoding(layout.values, layer.dtype).dithers;
  }
  tokens = sweepTokensFor(layout, layer.dtype, 2 * kTile, 1);
  const auto takeOwn = [&](int size) { return std::exchange(ownBytes, ownBytes + size); };
  int commonBytes = schedule.warps * kTile * tokens * 4;
  for (const Side side : {kKeys, kValues}) {
    const TensorLayout& tensor = layout[side];
    tiles[side] = roundUp(tensor.channelTiles, schedule.warps) / schedule.warps;
    const int channels = tiles[side] * kTile;
    areAlike[side] = channels * schedule.warps == tensor.dim && channels % tensor.span == 0 &&
                     tiles[side] * tensor.bits % 4 == 0 &&
                     (!tensor.scaleType || tensor.channelGroups == 1) &&
                     (!tensor.meanType || Decoding(tensor, layer.dtype).keepsOffsetsApart);
    prepared[side] = takeOwn(Decoding(tensor, layer.dtype).preparedBytes);
    commonBytes = std::max(commonBytes, kRotatedQueries * queryStride(tensor) * 4);
    for (const bool coded : {false, true}) {
      QueryForm& added = forms_.emplace_back(tensor, layer.dtype, coded);
      added.channelTiles = tiles[side];
      added.mayDropTerm = false;
      if (side == kValues && !scoresLatentExactly) added.terms = 1;
    }
  }
  registers = tiles[kValues] * 8 + tokens / 2 + (layer.isLatent ? tiles[kValues] * tokens / 4 : 0);
  for (const Side side : scored) {
    const int exact = takeOwn(form(side, false).bytes());
    parked_[2UL * side] = exact;
    parked_[2UL * side + 1] =
        form(side, true) == form(side, false) ? exact : takeOwn(form(side, true).bytes());
    registers += form(side, true).registers();
  }
  common = schedule.stages * layout.bytes;
  own = common + commonBytes;
  bytes = own + schedule.warps * ownBytes;
}

}  // namespace kvx

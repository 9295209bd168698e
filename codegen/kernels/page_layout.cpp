#include "codegen/kernels/page_layout.h"

#include <numeric>

namespace kvx {
namespace {

// A page is large enough to be worth one copy, and small enough for every warp to hold some.
constexpr int kEnoughTokens = 64;
constexpr int kLargePageBytes = 11 * 1024;

}  // namespace

TensorLayout::TensorLayout(const TensorSpec& spec, Side side)
    : spec(&spec),
      side(side),
      dim(spec.dim),
      paddedDim(roundUp(dim, kTile)),
      channelTiles(paddedDim / kTile),
      bits(spec.bits),
      slotsPerByte(8 % bits == 0 ? 8 / bits : 1),
      groupTokens(spec.groupTokens),
      groupChannels(spec.groupChannels >= dim ? paddedDim : spec.groupChannels),
      channelGroups(roundUp(paddedDim, groupChannels) / groupChannels) {
  span = paddedDim % 32 == 0 && (groupChannels == 1 || groupChannels % 32 == 0) ? 32 : 16;
  const int tileBits = channelTiles * 4 * bits;
  const int stripTiles = 16 / std::gcd(tileBits, 16);
  stripTokens = stripTiles * kTile;
  stripWords = stripTiles * tileBits / 16;
  vectorWords = std::gcd(stripWords, 4);
  if (spec.format) {
    scaleType = spec.format->scaleType;
    offsetType = spec.format->offsetType;
  }
  if (scaleType) {
    const bool alongColumns = side == kKeys ? groupChannels == 1 : groupTokens == 1;
    scaling = alongColumns ? Scaling::Columns : Scaling::Rows;
  }
}

void TensorLayout::placeInPage(int pageTokens, int firstByte) {
  tokenGroups = pageTokens / groupTokens;
  const int groups = tokenGroups * (groupTokens > 1 && groupChannels > 1 ? 2 : channelGroups);
  const auto size = [&](std::optional<FloatType> type) {
    return type ? roundUp(groups * bytesOf(*type), 16) : 0;
  };
  codesByte = firstByte;
  scalesByte = codesByte + pageTokens * paddedDim * bits / 8;
  offsetsByte = scalesByte + size(scaleType);
  bytes = offsetsByte + size(offsetType) - firstByte;
}

PageLayout::PageLayout(const LayerSpec& layer)
    : keys(layer.keys, kKeys),
      values(layer.values, kValues),
      stripTokens(std::lcm(keys.stripTokens, values.stripTokens)) {
  const auto resize = [&](int pageTokens) {
    tokens = pageTokens;
    keys.placeInPage(tokens, 0);
    values.placeInPage(tokens, keys.bytes);
    bytes = keys.bytes + values.bytes;
  };
  resize(std::lcm(stripTokens, std::lcm(keys.groupTokens, values.groupTokens)));
  while (tokens < kEnoughTokens && 2 * bytes <= kLargePageBytes) resize(2 * tokens);
}

}  // namespace kvx

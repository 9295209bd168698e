#include "codegen/layout/page_layout.h"

#include <algorithm>
#include <numeric>

namespace kvx {
namespace {

// A page is large enough to be worth one copy, and small enough for every warp to hold some.
constexpr int kEnoughTokens = 64;
constexpr int kLargePageBytes = 11 * 1024;

bool canLead(const TensorLayout& mine, const TensorLayout& other, bool withHoles) {
  const Residual& residual = mine.spec->residual;
  const bool inBlocks = residual.kind == Residual::Kind::Block;
  if (withHoles) {
    // Holes shift one side's flushes against the other's.
    const bool alike = residual.kind == other.spec->residual.kind &&
                       residual.tokens == other.spec->residual.tokens &&
                       flushUnit(mine) == flushUnit(other);
    return !alike && (inBlocks ? 0 : residual.tokens) < longestResidual(other);
  }
  const kvx_abi_tensor first = describeTensor(mine);
  const kvx_abi_tensor second = describeTensor(other);
  const int enough =
      residual.tokens + other.spec->residual.tokens + std::lcm(flushUnit(mine), flushUnit(other));
  // A lead is at its largest just after a flush.
  for (int length = inBlocks ? 0 : residual.tokens; length <= enough + flushUnit(mine);
       length += flushUnit(mine)) {
    if (kvx_abi_flushed(&first, length) > kvx_abi_flushed(&second, length)) return true;
  }
  return false;
}

}  // namespace

kvx_abi_tensor describeTensor(const TensorLayout& tensor) {
  const Residual& residual = tensor.spec->residual;
  const bool inBlocks = residual.kind == Residual::Kind::Block;
  return {.dim = static_cast<std::uint32_t>(tensor.dim),
          .bits = static_cast<std::uint32_t>(tensor.bits),
          .group_tokens = static_cast<std::uint32_t>(tensor.spec->tokensTogether()),
          .residual_kind = inBlocks ? KVX_ABI_RESIDUAL_BLOCK : KVX_ABI_RESIDUAL_SLIDING,
          .residual_tokens = static_cast<std::uint32_t>(residual.tokens),
          .page_bytes = static_cast<std::uint32_t>(tensor.bytes),
          .spare_tokens = static_cast<std::uint32_t>(tensor.spareTokens),
          .never_leads = tensor.canLead ? 0U : 1U};
}

int flushUnit(const TensorLayout& tensor) {
  const Residual& residual = tensor.spec->residual;
  return residual.kind == Residual::Kind::Block ? residual.tokens : tensor.spec->tokensTogether();
}

int longestResidual(const TensorLayout& tensor) {
  const Residual& residual = tensor.spec->residual;
  return (residual.kind == Residual::Kind::Block ? 0 : residual.tokens) + flushUnit(tensor) - 1;
}

TensorLayout::TensorLayout(const LayerSpec& layer, Side side)
    : spec(side == kKeys ? &layer.keys : &layer.values),
      side(side),
      dim(spec->dim),
      paddedDim(roundUp(dim, kTile)),
      channelTiles(paddedDim / kTile),
      bits(spec->bits),
      codesPerByte(8 % bits == 0 ? 8 / bits : 1),
      groupTokens(layer.freesEvicted() && spec->groupChannels > 1 ? 1 : spec->groupTokens),
      groupChannels(spec->groupChannels >= dim ? paddedDim : spec->groupChannels),
      channelGroups(roundUp(paddedDim, groupChannels) / groupChannels) {
  span = paddedDim % 32 == 0 && (groupChannels == 1 || groupChannels % 32 == 0) ? 32 : 16;
  const int tileBits = channelTiles * 4 * bits;
  const int stripTiles = 16 / std::gcd(tileBits, 16);
  stripTokens = stripTiles * kTile;
  stripWords = stripTiles * tileBits / 16;
  vectorWords = std::gcd(stripWords, 4);
  if (spec->format) {
    scaleType = spec->format->scaleType;
    offsetType = spec->format->offsetType;
  }
  if (spec->meanTokens > 0) meanType = layer.dtype;
  if (scaleType) {
    const bool alongColumns = side == kKeys ? groupChannels == 1 : groupTokens == 1;
    scaling = alongColumns ? Scaling::Columns : Scaling::Rows;
  }
}

void TensorLayout::placeInPage(int pageTokens, int firstByte) {
  tokenGroups = pageTokens / groupTokens;
  const int groups = tokenGroups * (hasGapsInGroups() ? 2 : channelGroups);
  const auto size = [&](std::optional<FloatType> type) {
    return type ? roundUp(groups * bytesOf(*type), 16) : 0;
  };
  codesByte = firstByte;
  scalesByte = codesByte + pageTokens * paddedDim * bits / 8;
  offsetsByte = scalesByte + size(scaleType);
  meansByte = offsetsByte + size(offsetType);
  bytes = meansByte + (meanType ? pageTokens / spec->meanTokens * paddedDim * 2 : 0) - firstByte;
}

TensorLayout TensorLayout::offsets() const {
  TensorLayout view = *this;
  view.scaleType = offsetType;
  view.scalesByte = offsetsByte;
  view.offsetsByte = meansByte;
  return view;
}

TensorLayout TensorLayout::means() const {
  TensorLayout view = *this;
  view.scaleType = meanType;
  view.scalesByte = meansByte;
  view.offsetsByte = codesByte + bytes;
  view.groupTokens = spec->meanTokens;
  view.groupChannels = 1;
  view.tokenGroups = tokenGroups / spec->meanTokens;
  view.channelGroups = paddedDim;
  view.scaling = side == kKeys ? Scaling::Columns : Scaling::Rows;
  return view;
}

bool TensorLayout::hasByteParameters() const {
  return (scaleType && bytesOf(*scaleType) == 1) || (offsetType && bytesOf(*offsetType) == 1);
}

PageLayout::PageLayout(const LayerSpec& layer)
    : keys(layer, kKeys),
      values(layer, kValues),
      stripTokens(std::lcm(keys.stripTokens, values.stripTokens)) {
  const auto resize = [&](int pageTokens) {
    tokens = pageTokens;
    keys.placeInPage(tokens, 0);
    values.placeInPage(tokens, keys.bytes);
    bytes = keys.bytes + values.bytes;
  };
  resize(
      std::lcm(stripTokens, std::lcm(layer.keys.tokensTogether(), layer.values.tokensTogether())));
  while (tokens < kEnoughTokens && 2 * bytes <= kLargePageBytes) resize(2 * tokens);

  const bool holes = layer.freesEvicted();
  for (const auto [mine, other] : {std::pair{&keys, &values}, {&values, &keys}}) {
    mine->canLead = canLead(*mine, *other, holes);
    if (holes && mine->canLead)
      other->spareTokens = std::max(flushUnit(*mine), longestResidual(*other));
  }
}

kvx_abi_layer_class describeLayer(const LayerSpec& layer) {
  const PageLayout layout(layer);
  return {.struct_size = sizeof(kvx_abi_layer_class),
          .q_heads = static_cast<std::uint32_t>(layer.qHeads),
          .kv_heads = static_cast<std::uint32_t>(layer.kvHeads),
          .tensors = {describeTensor(layout.keys), describeTensor(layout.values)},
          .page_layout_version = kPageLayoutVersion,
          .page_tokens = static_cast<std::uint32_t>(layout.tokens),
          .page_bytes = static_cast<std::uint32_t>(layout.bytes),
          .window = static_cast<std::uint32_t>(layer.window),
          .has_sinks = layer.sinks ? 1U : 0U,
          .scale = layer.scale,
          .softcap = layer.softcap,
          .exact_first = static_cast<std::uint32_t>(layer.exactFirst),
          .is_chunked = layer.isChunked ? 1U : 0U,
          .is_latent = layer.isLatent ? 1U : 0U};
}

}  // namespace kvx

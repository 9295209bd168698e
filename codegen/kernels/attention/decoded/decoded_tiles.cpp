#include "codegen/kernels/attention/decoded/decoded_tiles.h"

#include <cmath>
#include <numeric>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// Each token of a tile rounds up to fp16 at its own threshold, so a level is right on average.
F32 dithered(F32 level, I32 tokenInTile) {
  constexpr int kLastPlace = 1 << 13;  // of fp16, in the bits of a float
  constexpr int kStep = kLastPlace / kTile;
  return fromBits((bitsOf(level) + (tokenInTile * kStep + kStep / 2)) & -kLastPlace);
}

}  // namespace

DecodedTiles::DecodedTiles(const Pass& pass, const Decoding& decoding, Side side, int count,
                           const PreparedPage& from, I32 firstToken, Address levelTable)
    : Tiles(pass, side, count, from.page, firstToken, levelTable),
      decoding_(decoding),
      firstToken_(firstToken),
      prepared_(from.prepared) {
  dtype = decoding_.type;
  leavesCentre = leavesCentre && decoding_.scalesWeights;
  if (decoding_.inPairs) readParametersFrom(from.prepared + -tensor.scalesByte);
}

DecodedTiles::DecodedTiles(const Pass& pass, Side side, int count)
    : Tiles(pass, side, count), decoding_(tensor, dtype) {}

void DecodedTiles::loadEarly(int tile, int channelTile) {
  loadLevels(tile, channelTile);
  if (scaling() != Scaling::None && !decoding_.scalesLogits)
    parameter(Parameter::Scale, tile, channelTile, 0);
  if (hasOffsets() && !decoding_.keepsOffsetsApart)
    parameter(Parameter::Offset, tile, channelTile, 0);
}

std::vector<Fragment> DecodedTiles::terms(int tile, int channelTile, I32 gain) {
  levels_ = levels(tile, channelTile);
  if (!coded || !tensor.spec->format) return levels_.fragments;
  std::vector<Fragment> fragments(decoding_.terms);
  for (int i = 0; i < 4; ++i) {
    const Words words =
        decoding_.inPairs ? inPairs(tile, channelTile, i) : inFloats(tile, channelTile, i, gain);
    for (const auto [fragment, word] : llvm::zip(fragments, words)) fragment[i] = word;
  }
  return fragments;
}

Fragment DecodedTiles::codes(int tile, int channelTile) {
  if (!decoding_.alternates) return levels(tile, channelTile).fragments[0];
  Fragment fragment;
  for (int i = 0; i < 4; ++i) {
    const int at = shift(channelTile, i % 2);
    fragment[i] = codesAt(at, tile, channelTile, i, ((1 << tensor.bits) - 1) << (at + 16));
  }
  return fragment;
}

Columns DecodedTiles::scales(int tile, int channelTile) {
  return {parameter(Parameter::Scale, tile, channelTile, 0).words[0],
          parameter(Parameter::Scale, tile, channelTile, 2).words[0]};
}

Columns DecodedTiles::offsetColumns(int tile, int firstGroup) const {
  const Bool isFirst = quad().g % 2 == 0;
  const I32 channel =
      min(quad().g / 2 + firstGroup, tensor.channelGroups - 1) * tensor.groupChannels;
  const I32 array =
      select(isFirst, hasOffsets() ? tensor.offsetsByte - tensor.scalesByte : 0, I32(0));
  const I32 mask = select(isFirst, hasOffsets() ? -1 : 0xffff, I32(~0xffff));
  const Words pairs =
      loadWords(prepared_ + (tensor.groupOf<I32>(quad().t * 2, channel) * 2 + array) +
                    tensor.groupOf<I32>(firstToken_ + tile * kTile, 0) * 2,
                2);
  return {pairs[0] & mask, pairs[1] & mask};
}

Words DecodedTiles::inPairs(int tile, int channelTile, int index) {
  I32 level = levels_.fragments[0][index];
  if (!minifloatOf(*tensor.spec)) {
    if (decoding_.scalesLogits) {
      return {codesAt(decoding_.codeShift(index % 2), tile, channelTile, index)};
    }
    // The code is put in the mantissa of a number in which its lowest bit is worth 1.
    const int at = shift(channelTile, index % 2);
    const unsigned base = (25U - at) << 10;
    const I32 raised = codesAt(at, tile, channelTile, index, inBothHalves(base));
    level = pairAdd(raised, inBothHalves(0x8000U | base |
                                         static_cast<unsigned>(std::ldexp(decoding_.centre, at))));
  }
  if (!tensor.scaleType || decoding_.scalesLogits) return {level};
  const auto pair = [&](Parameter which) {
    return parameter(which, tile, channelTile, index).words[0];
  };
  const I32 scale = pair(Parameter::Scale);
  if (hasOffsets() && !decoding_.keepsOffsetsApart) {
    const I32 offset = pair(Parameter::Offset);
    const I32 rounded = pairFma(level, scale, offset);
    if (decoding_.terms == 1) return {rounded};
    const auto leftOver = [&](int e) {
      return fma(unpack(dtype, level, e), unpack(dtype, scale, e), unpack(dtype, offset, e)) -
             unpack(dtype, rounded, e);
    };
    return {rounded, packLoosely(dtype, leftOver(0), leftOver(1))};
  }
  return {pairProduct(dtype, level, scale, false), pairProduct(dtype, level, scale, true)};
}

Words DecodedTiles::inFloats(int tile, int channelTile, int index, I32 gain) {
  const F32 factor = powerOfTwo(gain + exponent(channelTile, index % 2));
  std::array<F32, 2> numbers;
  for (const int e : {0, 1}) {
    const I32 pair = levels_.fragments[hasTable(*tensor.spec) ? e : 0][index];
    const F32 level = hasTable(*tensor.spec) ? unpack(dtype, pair, 0) + unpack(dtype, pair, 1)
                                             : unpack(dtype, pair, e);
    const auto of = [&](Parameter which) { return parameter(which, tile, channelTile, index)[e]; };
    const F32 scale = tensor.scaleType ? of(Parameter::Scale) * factor : factor;
    numbers[e] =
        hasOffsets() ? fma(level, scale, of(Parameter::Offset) * powerOfTwo(gain)) : level * scale;
    if (hasMeans()) numbers[e] = fma(of(Parameter::Mean), powerOfTwo(gain), numbers[e]);
  }
  const auto toRound = [&](int e) {
    return decoding_.dithers ? dithered(numbers[e], quad().t * 2 + (index / 2 * 8 + e))
                             : numbers[e];
  };
  const I32 rounded = (decoding_.terms == 1 ? packLoosely : pack)(dtype, toRound(0), toRound(1));
  Words words{rounded};
  if (tensor.side == kValues) words = liveOnly({dtype, words}, tile, index / 2).words;
  if (decoding_.terms == 1) return words;
  return {words[0], packLoosely(dtype, numbers[0] - unpack(dtype, rounded, 0),
                                numbers[1] - unpack(dtype, rounded, 1))};
}

ParameterPair DecodedTiles::parameter(Parameter which, int tile, int channelTile, int index) {
  const TensorLayout array = arrayOf(tensor, which);
  const int firstTile = tile - tile % tilesPerRun(which);
  const auto pairs = [&](I32 laneToken, I32 laneChannel, int channel, int length) -> const auto& {
    std::vector<ParameterPair>& loaded = loaded_[{which, firstTile, channel}];
    if (loaded.empty())
      loaded = parameters(which, firstTile, laneToken, laneChannel, channel, length);
    return loaded;
  };
  const bool keys = tensor.side == kKeys;
  const int channel = channelTile * kTile;
  if (array.scaling == Scaling::Columns && keys) {
    const int inSpan = channel % tensor.span;
    return pairs(0, tensor.channelAt<I32>(0, quad().t * 2), channel - inSpan,
                 tensor.span / 8)[inSpan / 8 + index / 2];
  }
  if (array.scaling == Scaling::Columns) {
    const int group = channel / tensor.groupChannels;
    const int together = std::gcd(tensor.channelGroups, 2);
    return pairs(quad().t * 2, 0, (group - group % together) * tensor.groupChannels,
                 2 * together)[2 * (group % together) + index / 2];
  }

  // A row's two numbers have the same scale. Those of rows g and g + 8 are stored as a pair.
  const bool differsByRow = keys ? array.groupTokens == 1 : array.groupChannels == 1;
  const ParameterPair& ofRows =
      !differsByRow ? pairs(0, 0, 0, 1)[0]
      : keys        ? pairs(quad().g, 0, 0, tensor.channelGroups)[channel / tensor.groupChannels]
             : pairs(0, tensor.channelAt<I32>(0, quad().g), 0, tensor.channelTiles)[channelTile];
  const int row = differsByRow ? index % 2 : 0;
  if (ofRows.type == FloatType::F32) return {ofRows.type, {ofRows.words[row], ofRows.words[row]}};
  return {ofRows.type, {permute(ofRows.words[0], 0x1010 + 0x2222 * row)}};
}

}  // namespace kvx::ir

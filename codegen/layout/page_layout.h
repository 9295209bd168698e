// Where a page keeps each code, scale, offset and mean. Every kernel goes through this one
// definition, with plain integers while it is built or with lane values when it runs. A page holds
// all that is needed to read it, so it means the same in any cache that it is shared with or moved
// to.
//
// Codes lie in the order in which lanes feed them to mma.m16n8k16, as its A operand. Lane 4g + t
// holds rows g and g + 8, and of each the pairs of columns at 2t and 2t + 8. For keys the rows are
// tokens and the columns channels; for values it is the other way round.
//
// A lane's codes form two strings of bits, one through the low halves of its words and one through
// the high halves, so that a single mask gives a pair. With 2-bit keys, a lane's first word is
//
//   bits  0-1   2-3    4-5    6-7    8-9   ...  14-15 | 16-31
//   row    g   g + 8    g    g + 8    g    ...  g + 8 | the same, one column on
//   col   2t    2t    2t+16  2t+16  2t+8   ...  2t+24 |
//
// Columns are not in channel order: within a span of 32 channels (or 16), lane t has a run of
// neighbouring ones, so that 16-bit rows load in the same order with one wide access.
#pragma once

#include <optional>

#include "abi/library_abi.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// Counts the changes to where a page keeps anything.
inline constexpr int kPageLayoutVersion = 2;
inline constexpr int kTile = 16;

enum Side : int { kKeys = 0, kValues = 1 };  // NOLINT(performance-enum-size): an index

constexpr int roundUp(int number, int multiple) {
  return (number + multiple - 1) / multiple * multiple;
}
constexpr int bytesOf(FloatType type) {
  if (type == FloatType::E4M3 || type == FloatType::E8M0) return 1;
  return type == FloatType::F32 ? 4 : 2;
}
// A type of one byte is worked with in a 16-bit type that holds it exactly.
constexpr FloatType widened(FloatType type) {
  if (type == FloatType::E8M0) return FloatType::BF16;
  return type == FloatType::E4M3 ? FloatType::F16 : type;
}

// A code's place: it has this index in the string through the low or the high `element` of a
// lane's words. A strip is the fewest tiles of tokens that fill whole words.
template <class Int>
struct CodePlace {
  Int strip, lane, element, index;
};

template <class Int>
struct Cell {
  Int token, channel;
};

// How a scale meets the multiplication.
enum class Scaling : unsigned char {
  None,
  Columns,  // it differs from column to column, and goes into the B operand
  Rows,     // it is the same along a row's group, and is applied to that group's sum
};

// The keys' or the values' part of a page.
struct TensorLayout {
  TensorLayout(const LayerSpec& layer, Side side);
  void placeInPage(int pageTokens, int firstByte);

  // Layouts whose scales are this one's offsets, or its means, so that one code finds all three.
  [[nodiscard]] TensorLayout offsets() const;
  [[nodiscard]] TensorLayout means() const;
  [[nodiscard]] bool hasByteParameters() const;

  // The channel at position `index` of 8 in the tensor's half tile of that number.
  template <class Int>
  [[nodiscard]] Int channelAt(Int halfTile, Int index) const {
    return halfTile / (span / 8) * span + index / 2 * (span / 4) + halfTile % (span / 8) * 2 +
           index % 2;
  }

  // `tile` counts within the strip.
  template <class Int>
  [[nodiscard]] Int indexOf(Int tile, Int channelTile, Int rowHalf, Int columnHalf) const {
    const Int row = (tile * channelTiles + channelTile) * 2 + rowHalf;
    return row / codesPerByte * (2 * codesPerByte) + columnHalf * codesPerByte + row % codesPerByte;
  }

  template <class Int>
  [[nodiscard]] CodePlace<Int> place(Int token, Int channel) const {
    const Int halfTile = channel / span * (span / 8) + channel % (span / 4) / 2;
    const Int channelIndex = channel % span / (span / 4) * 2 + channel % 2;
    const Int tokenHalf = token / 8 % 2;
    const bool keys = side == kKeys;
    const Int row = keys ? token % 8 : channelIndex;
    const Int column = keys ? channelIndex : token % 8;
    return {token / stripTokens, row * 4 + column / 2, column % 2,
            indexOf<Int>(token % stripTokens / kTile, halfTile / 2, keys ? tokenHalf : halfTile % 2,
                         keys ? halfTile % 2 : tokenHalf)};
  }

  // The inverse of `place`.
  template <class Int>
  [[nodiscard]] Cell<Int> cellAt(const CodePlace<Int>& at) const {
    const Int rows = at.index / (2 * codesPerByte) * codesPerByte + at.index % codesPerByte;
    const Int columnHalf = at.index / codesPerByte % 2;
    const Int row = at.lane / 4;
    const Int column = at.lane % 4 * 2 + at.element;
    const Int firstToken = at.strip * stripTokens + rows / (2 * channelTiles) * kTile;
    const Int firstHalfTile = rows / 2 % channelTiles * 2;
    if (side == kKeys) {
      return {firstToken + rows % 2 * 8 + row, channelAt<Int>(firstHalfTile + columnHalf, column)};
    }
    return {firstToken + columnHalf * 8 + column, channelAt<Int>(firstHalfTile + rows % 2, row)};
  }

  // Code i is bits i * bits ... of a lane's string; each word holds 16 bits of both strings.
  template <class Int>
  [[nodiscard]] Int wordByte(Int strip, Int lane, Int word) const {
    return (strip * stripWords + word / vectorWords * vectorWords) * 128 +
           lane * (4 * vectorWords) + word % vectorWords * 4 + codesByte;
  }

  // Which scale and offset a value has. What one lane needs of a tile lies together.
  template <class Int>
  [[nodiscard]] Int groupOf(Int token, Int channel) const {
    const Int tokenGroup = token / groupTokens;
    if (hasGapsInGroups()) return tokenGroup * 2;  // each has a pair to itself
    if (groupTokens > 1 && side == kKeys) {
      return (channel / span * tokenGroups + tokenGroup) * span + channel % span;
    }
    if (groupTokens > 1) {
      const Int row = channel % span / (span / 4) * 2 + channel % 2;
      const Int halfTile = channel / span * (span / 8) + channel % (span / 4) / 2;
      return (tokenGroup * 8 + row) * (2 * channelTiles) + halfTile;
    }
    const Int channelGroup = channel / groupChannels;
    const Int tokenHalf = token / 8 % 2;
    if (side == kKeys) {
      return ((token / kTile * 8 + token % 8) * channelGroups + channelGroup) * 2 + tokenHalf;
    }
    return ((token / kTile * 4 + token % 8 / 2) * channelGroups + channelGroup) * 4 +
           tokenHalf * 2 + token % 2;
  }

  template <class Int>
  [[nodiscard]] Int scaleByte(Int token, Int channel) const {
    return groupOf(token, channel) * bytesOf(*scaleType) + scalesByte;
  }

  // A cell of the group that forms a pair with this cell's.
  template <class Int>
  [[nodiscard]] Cell<Int> neighbourOf(const Cell<Int>& cell) const {
    if (groupTokens == 1) return {cell.token ^ (side == kKeys ? 8 : 1), cell.channel};
    return {cell.token, groupChannels == 1 ? cell.channel ^ (side == kKeys ? 1 : 2) : cell.channel};
  }

  // Only every other place in the arrays of scales and offsets is a group's, and the rest may hold
  // any bits.
  [[nodiscard]] bool hasGapsInGroups() const { return groupTokens > 1 && groupChannels > 1; }

  // The inverse of `groupOf`, as far as tokens go.
  template <class Int>
  [[nodiscard]] Int firstTokenOf(Int group) const {
    if (hasGapsInGroups()) return group / 2 * groupTokens;
    if (groupTokens > 1 && side == kKeys) return group / span % tokenGroups * groupTokens;
    if (groupTokens > 1) return group / paddedDim * groupTokens;
    const Int tile = group / (kTile * channelGroups) * kTile;
    if (side == kKeys) return tile + group / (2 * channelGroups) % 8 + group % 2 * 8;
    return tile + group / (4 * channelGroups) % 4 * 2 + group / 2 % 2 * 8 + group % 2;
  }

  const TensorSpec* spec;
  Side side;
  int dim, paddedDim, channelTiles, span;
  int bits, codesPerByte;
  int stripTokens, stripWords, vectorWords;
  // What shares one stored scale. A group of the whole row has `paddedDim` channels. Where a repack
  // may move tokens, each row of such a group has its own copy, and so keeps its codes.
  int groupTokens, groupChannels;
  int channelGroups;
  Scaling scaling = Scaling::None;
  std::optional<FloatType> scaleType, offsetType, meanType;

  bool canLead = false;  // it may have more tokens flushed than the other side
  int spareTokens = 0;   // in its ring

  int tokenGroups = 0;
  int codesByte = 0, scalesByte = 0, offsetsByte = 0, meansByte = 0, bytes = 0;
};

kvx_abi_tensor describeTensor(const TensorLayout& tensor);
// What the runtime must know of a layer; `shape` is left null.
kvx_abi_layer_class describeLayer(const LayerSpec& layer);
// The tokens that a flush moves on by, and the most that it leaves exact.
int flushUnit(const TensorLayout& tensor);
int longestResidual(const TensorLayout& tensor);

struct PageLayout {
  explicit PageLayout(const LayerSpec& layer);
  const TensorLayout& operator[](Side side) const { return side == kKeys ? keys : values; }

  TensorLayout keys, values;
  int stripTokens;  // whole strips of both
  int tokens = 0;
  int bytes = 0;
};

}  // namespace kvx

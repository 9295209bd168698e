// A lane's share of some keys or values, as floats. It is the share that the page layout gives it,
// so that every load is wide: of keys, every eighth token and a quarter of the channels; of values,
// a quarter of the tokens and an eighth of the channels.
#pragma once

#include <functional>

#include "codegen/kernels/attention/pass.h"

namespace kvx::ir {

// How far a lane's cells are from lane 0's.
template <class Int>
Cell<Int> laneShift(const TensorLayout& tensor, Int lane) {
  if (tensor.side == kKeys) return {lane / 4, tensor.channelAt<Int>(0, lane % 4 * 2)};
  return {lane % 4 * 2, tensor.channelAt<Int>(0, lane / 4)};
}

// Those of the first `tokens` tokens, or `channels` channels, that lane 0 holds.
std::vector<int> laneTokens(const TensorLayout& tensor, int tokens);
std::vector<int> laneChannels(const TensorLayout& tensor, int channels);

// The number that a lane has where lane 0 has this cell, counted from a given corner.
using Numbers = std::function<F32(int token, int channel)>;

// A row's codes can be decoded from each multiple of this many channels.
int chunkChannels(const TensorLayout& tensor);

struct CodedPage {
  Address page, levelTable;
  Cell<I32> corner;  // at the start of a strip and of a chunk
  // What `fetchCoded` gave for so many tokens from the corner, if it was called.
  Words fetched = {};
  int fetchedTokens = 0;
};
// Loads all that the lane needs of whole rows. It can be done long before they are decoded.
Words fetchCoded(const Pass& pass, Side side, Address page, I32 firstToken, int tokens);
Numbers codedNumbers(const Pass& pass, Side side, const CodedPage& from);

// A side that has bare levels can give its parts instead. A pair of levels is that of fp16 for the
// cell and the next, read as a float. Unless it is mirrored, a code times `codeUnit` is its level
// plus the centre.
enum class Part : std::uint8_t { Code, PairOfLevels, Scale };
Numbers codedParts(const Pass& pass, Side side, const CodedPage& from, Part part);
// Of keys it depends on the token alone, and of values on the channel alone.
float codeUnit(const Target& target, const TensorLayout& tensor, int token, int channel);
// Codes are all positive, so their long sums would round too coarsely for the levels. These tokens'
// values therefore give the highest code minus their own, and their weights are negated.
template <class Int>
auto isMirrored(Int token) {
  return token / 8 % 2 == 1;
}

// The numbers of exact rows. Slots outside `live` repeat one inside.
Numbers exactNumbers(const Pass& pass, Side side, const Cell<I32>& corner, const Slots& live);

}  // namespace kvx::ir

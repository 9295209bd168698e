#include "codegen/kernels/attention/tensor_cores/tiles.h"

#include <numeric>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

int mantissaBits(FloatType type) { return type == FloatType::F16 ? 10 : 7; }
int bias(FloatType type) { return type == FloatType::F16 ? 15 : 127; }

}  // namespace

// A masked code is a subnormal wherever it lies in its byte, so it is not moved.
int TileKind::shift(int channelTile, int rowHalf) const {
  return tensor.indexOf(0, channelTile, rowHalf, 0) % tensor.codesPerByte * tensor.bits;
}

int TileKind::exponent(int channelTile, int rowHalf) const {
  if (!coded || !tensor.spec->format) return 0;
  if (hasTable(*tensor.spec)) return tableExponent(*tensor.spec);
  if (const auto minifloat = minifloatOf(*tensor.spec)) return bias(dtype) - minifloat->bias;
  return bias(dtype) + mantissaBits(dtype) - 1 - shift(channelTile, rowHalf);
}

int TileKind::headroom() const {
  if (dtype == FloatType::F16) return 14;
  // bf16 has range to spare, except that its subnormals must be lifted into fp32's normals.
  return exponent(0, 0) > 100 && !hasTable(*tensor.spec) ? 80 : 0;
}

Tiles::Tiles(const Pass& pass, Side side, int count, Address page, I32 firstToken,
             Address levelTable)
    : TileKind(pass.layout[side], pass.layer.dtype, true),
      count(count),
      pass_(pass),
      quad_(pass.team),
      page_(page),
      levelTable_(levelTable),
      firstToken_(firstToken),
      strings_(std::in_place, tensor,
               page + tensor.wordByte<I32>(firstToken / tensor.stripTokens, pass.team.lane, 0),
               Access::Plain) {}

Tiles::Tiles(const Pass& pass, Side side, int count)
    : TileKind(pass.layout[side], pass.layer.dtype, false),
      count(count),
      pass_(pass),
      quad_(pass.team) {}

void Tiles::restrict(I32 first, const Slots& live) {
  first_ = first;
  live_ = live;
}

// Where the codes of a fragment's register `index` lie in the lane's strings.
std::pair<int, int> Tiles::stripAndBit(int tile, int channelTile, int index) const {
  const int stripTiles = tensor.stripTokens / kTile;
  return {tile / stripTiles,
          tensor.indexOf(tile % stripTiles, channelTile, index % 2, index / 2) * tensor.bits};
}

// Uniform codes are taken at bit `to` of each half.
I32 Tiles::levelPair(int strip, int bit, int to) {
  if (!tensor.spec->format) return strings_->word(strip, bit / 16);
  if (const auto minifloat = minifloatOf(*tensor.spec)) {
    return strings_->minifloats(strip, bit, mantissaBits(dtype) - minifloat->mantissaBits);
  }
  const I32 codes = strings_->field(strip, bit, tensor.bits, to);
  if (tensor.spec->format->levels == Levels::Uniform) return codes;
  // Numbers this small have the same bits in both types, so fp16's sum serves bf16 too.
  return pairAdd(codes, inBothHalves(0x8000U | 1U << (tensor.bits - 1 + to)));
}

I32 Tiles::flippedCodes(int flips, int tile, int channelTile, int index) {
  const auto [strip, bit] = stripAndBit(tile, channelTile, index);
  return strings_->field(strip, bit, tensor.bits, shift(channelTile, index % 2), flips);
}

I32 Tiles::lookUp(int strip, int bit, int element) {
  const int bits = tensor.bits;
  if (4 % bits != 0) {
    return loadWord(levelTable_ +
                    permute(strings_->field(strip, bit, bits, 2), 0x4410 + 0x22 * element));
  }
  // One mask makes a table offset of a code in each of a word's bytes.
  const I32 source = strings_->word(strip, bit / 16);
  const I32 moved = bit % 8 >= 2 ? source >> (bit % 8 - 2) : source << (2 - bit % 8);
  const I32 offsets = moved & (((1 << bits) - 1) * 0x04040404);
  return loadWord(levelTable_ + permute(offsets, 0x4440 + 2 * element + bit % 16 / 8));
}

I32 Tiles::exactPair(int tile, int tokenHalf, int halfTile) {
  const int perSpan = tensor.span / 8;
  const int span = halfTile / perSpan;
  Words& pairs = exactPairs_[{2 * tile + tokenHalf, span}];
  if (pairs.empty()) {
    const I32 slot = first_ + quad_.g + (tile * kTile + tokenHalf * 8);
    const Address row =
        pass_.source.exactRow(tensor.side, clamp(slot, live_->begin, live_->end - 1));
    const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
    const int first = span * tensor.span;
    pairs = first + tensor.span <= tensor.dim
                ? loadChannels(tensor, row + mine * 2, first, tensor.span / 4, true)
                : loadChannels(tensor, row, mine + first, tensor.span / 4, false);
  }
  return pairs[halfTile % perSpan];
}

void Tiles::loadEarly() {
  for (int tile = 0; tile < count; ++tile) {
    for (int c = 0; c < tensor.channelTiles; ++c) loadLevels(tile, c);
  }
}

void Tiles::loadLevels(int tile, int channelTile) {
  for (int i = 0; i < 4; ++i) {
    if (coded) {
      const auto [strip, bit] = stripAndBit(tile, channelTile, i);
      strings_->word(strip, (bit + tensor.bits - 1) / 16);
    } else {
      exactPair(tile, i % 2, 2 * channelTile + i / 2);
    }
  }
}

AOperand Tiles::levels(int tile, int channelTile) {
  const bool keys = tensor.side == kKeys;
  const bool mayNotBeFinite = !tensor.spec->format || minifloatOf(*tensor.spec);
  const bool looksUp = coded && hasTable(*tensor.spec);
  std::vector<Fragment> fragments(looksUp ? 2 : 1);
  for (int i = 0; i < 4; ++i) {
    const int rowHalf = i % 2;
    const int columnHalf = i / 2;
    const auto [strip, bit] = stripAndBit(tile, channelTile, i);
    I32& pair = fragments[0][i];
    if (!coded) {
      pair = keys ? exactPair(tile, rowHalf, 2 * channelTile + columnHalf)
                  : transpose(exactPair(tile, columnHalf, 2 * channelTile + rowHalf));
    } else if (looksUp) {
      for (const int element : {0, 1}) fragments[element][i] = lookUp(strip, bit, element);
    } else {
      pair = levelPair(strip, bit, shift(channelTile, rowHalf));
      if (!keys && mayNotBeFinite) pair = liveOnly({dtype, {pair}}, tile, columnHalf).words[0];
    }
  }
  return {dtype, fragments};
}

std::vector<ParameterPair> Tiles::parameters(Parameter which, int tile, I32 laneToken,
                                             I32 laneChannel, int channel, int pairs) const {
  const bool scale = which == Parameter::Scale;
  const FloatType type = scale ? *tensor.scaleType : *tensor.offsetType;
  const int size = bytesOf(type);
  // The layout is a sum over digits, so the part known now can be an immediate.
  const I32 token = firstToken_ + tile * kTile;
  const bool apart = tensor.groupTokens == 1 || constantOf(laneToken);
  const Address from =
      page_ + tensor.groupOf<I32>(apart ? laneToken : token + laneToken, laneChannel) * size +
      tensor.groupOf<I32>(apart ? token : I32(0), 0) * size +
      (tensor.groupOf(0, channel) * size + (scale ? tensor.scalesByte : tensor.offsetsByte));
  const int perPair = size / 2;
  const Words words = loadWords(from, pairs * perPair);
  std::vector<ParameterPair> result;
  for (auto at = words.begin(); at != words.end(); at += perPair) {
    result.push_back({type, Words(at, at + perPair)});
  }
  return result;
}

Words Tiles::wordsOfPage(FloatType type, int firstByte) const {
  constexpr int kVectorBytes = 16;
  const int bytes = tensor.tokenGroups * tensor.channelGroups * bytesOf(type);
  Words words;
  for (int first = 0; first < bytes; first += kLanes * kVectorBytes) {
    I32 mine = pass_.team.lane * kVectorBytes;
    if (first + kLanes * kVectorBytes > bytes) mine = min(mine, bytes - first - kVectorBytes);
    llvm::append_range(words, loadWords(page_ + mine + (firstByte + first), kVectorBytes / 4));
  }
  return words;
}

// Groups outside the live slots may hold any bits, so a lane that would load one loads a live group
// instead.
Words Tiles::wordsOfLiveGroups(FloatType type, int firstByte) const {
  const int tokensAtOnce = tensor.groupTokens == 1 ? kTile : 1;
  const I32 lane = pass_.team.lane;
  Words words;
  for (int tile = 0; tile < count; tile += tilesPerRun()) {
    const I32 slot =
        clamp(first_ + lane % tokensAtOnce + tile * kTile, live_->begin, live_->end - 1);
    for (int first = 0; first < tensor.channelGroups; first += kLanes / tokensAtOnce) {
      const I32 channel =
          min(lane / tokensAtOnce + first, tensor.channelGroups - 1) * tensor.groupChannels;
      const I32 group = tensor.groupOf<I32>(firstToken_ + (slot - first_), channel);
      const Address at = page_ + (group * bytesOf(type) + firstByte);
      words.push_back(type == FloatType::F32 ? loadWord(at) : loadHalf(at));
    }
  }
  return words;
}

ScaleWords Tiles::scalesInOperand() const {
  ScaleWords scales;
  const auto add = [&](FloatType type, int firstByte) {
    llvm::append_range(scales[type],
                       live_ ? wordsOfLiveGroups(type, firstByte) : wordsOfPage(type, firstByte));
  };
  if (scaling() != Scaling::Columns) return scales;
  add(*tensor.scaleType, tensor.scalesByte);
  if (hasOffsets() && dtype == FloatType::BF16) add(*tensor.offsetType, tensor.offsetsByte);
  return scales;
}

Bool Tiles::isLive(int tile, int columnHalf, int element) const {
  if (!live_) return true;
  const I32 slot = first_ + quad_.t * 2 + (tile * kTile + columnHalf * 8 + element);
  return within(slot, live_->begin, live_->end);
}

ParameterPair Tiles::liveOnly(ParameterPair pair, int tile, int columnHalf) const {
  const auto mask = [&](int element, int bits) {
    return select(isLive(tile, columnHalf, element), I32(bits), I32(0));
  };
  if (pair.type == FloatType::F32) {
    return {pair.type, {pair.words[0] & mask(0, -1), pair.words[1] & mask(1, -1)}};
  }
  return {pair.type, {pair.words[0] & (mask(0, 0xffff) | mask(1, ~0xffff))}};
}

Bool Tiles::anyLive(int tile, int tiles) const {
  if (!live_) return true;
  return (first_ + tile * kTile < live_->end) & (first_ + (tile + tiles) * kTile > live_->begin);
}

int Tiles::tilesPerRun() const {
  return coded && tensor.groupTokens > 1 ? std::gcd(count, tensor.groupTokens / kTile) : 1;
}

Accumulator multiply(FloatType dtype, const Fragment& a, const BOperand& b, Accumulator sum) {
  for (const auto [low, high] : llvm::zip_equal(b[0], b[1])) sum = mma(dtype, a, {low, high}, sum);
  return sum;
}

Accumulator AOperand::times(const BOperand& b, Accumulator sum) const {
  if (fragments.size() == 1) return multiply(dtype, fragments[0], b, sum);
  for (const int element : {0, 1}) {
    BOperand repeated = b;
    for (I32& pair : llvm::concat<I32>(repeated[0], repeated[1])) {
      pair = permute(pair, 0x1010 + 0x2222 * element);
    }
    sum = multiply(dtype, fragments[element], repeated, sum);
  }
  return sum;
}

Words termsOf(FloatType dtype, const ParameterPair& pair) {
  if (pair.type == dtype) return pair.words;
  std::array<F32, 2> left{pair[0], pair[1]};
  Words terms;
  for (int i = 0; i < (pair.type == FloatType::F32 ? 3 : 2); ++i) {
    terms.push_back(pack(dtype, saturate(dtype, left[0]), saturate(dtype, left[1])));
    for (const int e : {0, 1}) left[e] = left[e] - unpack(dtype, terms.back(), e);
  }
  return terms;
}

I32 pairOfPowers(FloatType dtype, int exponent) {
  return inBothHalves(static_cast<unsigned>(bias(dtype) + exponent) << mantissaBits(dtype));
}

Accumulator zeros() { return {0.0F, 0.0F, 0.0F, 0.0F}; }

}  // namespace kvx::ir

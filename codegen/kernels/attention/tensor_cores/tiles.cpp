#include "codegen/kernels/attention/tensor_cores/tiles.h"

#include <cmath>
#include <numeric>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

int mantissaBits(FloatType type) { return type == FloatType::F16 ? 10 : 7; }
bool isSymmetric(const TensorLayout& tensor) {
  return tensor.spec->format && tensor.spec->format->levels == Levels::Symmetric;
}

int bias(FloatType type) { return type == FloatType::F16 ? 15 : 127; }

// Two of a word's bytes, its low or its high ones, as a pair of the widened type.
I32 widenPair(const Target& target, FloatType type, I32 word, int half) {
  if (type == FloatType::E4M3 && target.widensE4M3) return widenE4M3(word >> 16 * half);
  const I32 high = permute(word, 0x1404 + 0x2020 * half);  // each in the high byte of a half
  if (type == FloatType::E8M0) return high >> 1;
  const I32 small = ((high >> 1) & inBothHalves(0x3f80)) | (high & inBothHalves(0x8000));
  return pairProduct(FloatType::F16, small, pairOfPowers(FloatType::F16, 15 - 7), false);
}

}  // namespace

TensorLayout arrayOf(const TensorLayout& tensor, Parameter which) {
  if (which == Parameter::Scale) return tensor;
  return which == Parameter::Offset ? tensor.offsets() : tensor.means();
}

Words widenAll(const Target& target, FloatType type, const Words& words) {
  if (bytesOf(type) > 1) return words;
  Words pairs;
  for (const I32 word : words)
    pairs.insert(pairs.end(), {widenPair(target, type, word, 0), widenPair(target, type, word, 1)});
  return pairs;
}

TileKind::TileKind(const TensorLayout& tensor, FloatType dtype, bool coded)
    : tensor(tensor),
      dtype(dtype),
      coded(coded),
      leavesCentre(coded && isSymmetric(tensor) && !tensor.offsetType &&
                   (tensor.side == kKeys
                        ? tensor.scaling == Scaling::Rows
                        : tensor.scaling == Scaling::Columns && !tensor.meanType)) {}

// A masked code is a subnormal wherever it lies in its byte, so it is not moved, except to leave a
// bit below it for symmetric levels' halves.
int TileKind::shift(int channelTile, int rowHalf) const {
  return std::max(tensor.indexOf(0, channelTile, rowHalf, 0) % tensor.codesPerByte * tensor.bits,
                  isSymmetric(tensor) && !leavesCentre ? 1 : 0);
}

int TileKind::exponent(int channelTile, int rowHalf) const {
  if (!coded || !tensor.spec->format) return 0;
  if (hasTable(*tensor.spec)) return tableExponent(*tensor.spec);
  if (const auto minifloat = minifloatOf(*tensor.spec)) return bias(dtype) - minifloat->bias;
  return bias(dtype) + mantissaBits(dtype) - 1 - shift(channelTile, rowHalf);
}

F32 TileKind::addInCodes(F32 to, F32 levels, int channelTile, int rowHalf) const {
  // bf16's factor would be a subnormal, which Vulkan may flush to zero.
  const int all = exponent(channelTile, rowHalf);
  const int first = all > 126 ? 16 : 0;
  return fma(first > 0 ? levels * std::ldexp(1.0F, -first) : levels, std::ldexp(1.0F, first - all),
             to);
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

void Tiles::takeSlice(I32 index, int channelTiles) {
  firstChannel_ = index * (channelTiles * kTile);
  if (strings_) strings_->takeSlice(index, channelTiles * tensor.bits / 4);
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
  if (tensor.spec->format->levels == Levels::Uniform || leavesCentre) return codes;
  // Numbers this small have the same bits in both types, so fp16's sum serves bf16 too.
  return pairAdd(
      codes, inBothHalves(0x8000U | static_cast<unsigned>(std::ldexp(centreOf(*tensor.spec), to))));
}

I32 Tiles::codesAt(int to, int tile, int channelTile, int index, int flips) {
  const auto [strip, bit] = stripAndBit(tile, channelTile, index);
  return strings_->field(strip, bit, tensor.bits, to, flips);
}

I32 Tiles::lookUp(int strip, int bit, int element) {
  const int bits = tensor.bits;
  if (4 % bits != 0) {
    return loadWord(levelTable_ +
                    permute(strings_->field(strip, bit, bits, 2), 0x4410 + 0x22 * element));
  }
  // One mask makes a table offset of a code in each of a word's bytes.
  const I32 source = strings_->word(strip, bit / 16);
  if (pass_.team.target.hasByteInstructions) {
    const I32 codes = (source >> bit % 8) & (((1 << bits) - 1) * 0x01010101);
    return loadWord(levelTable_ + dotBytes(codes, 4 << (16 * element + bit % 16 / 8 * 8), 0));
  }
  const I32 moved = bit % 8 >= 2 ? source >> (bit % 8 - 2) : source << (2 - bit % 8);
  const I32 offsets = moved & (((1 << bits) - 1) * 0x04040404);
  return loadWord(levelTable_ + permute(offsets, 0x4440 + 2 * element + bit % 16 / 8));
}

// A byte has the codes of rows g and g + 8 in one column.
Fragment Tiles::lookUpPairs(int tile, int channelTile) {
  Fragment fragment;
  for (const int index : {0, 2}) {
    const auto [strip, bit] = stripAndBit(tile, channelTile, index);
    const auto column = [&](int element) {
      const I32 weights = I32(kPairEntryBytes) << (16 * element + bit % 16);
      return loadWord(*pairTable_ +
                      dotBytes(strings_->word(strip, bit / 16), weights, pass_.team.lane * 4));
    };
    const I32 even = column(0);
    const I32 odd = column(1);
    fragment[index] = permute(even, odd, 0x5410);
    fragment[index + 1] = permute(even, odd, 0x7632);
  }
  return fragment;
}

I32 Tiles::exactPair(int tile, int tokenHalf, int halfTile) {
  const int perSpan = tensor.span / 8;
  const int span = halfTile / perSpan;
  Words& pairs = exactPairs_[{2 * tile + tokenHalf, span}];
  if (pairs.empty()) {
    const I32 slot = first_ + quad_.g + (tile * kTile + tokenHalf * 8);
    const Address row =
        pass_.source.exactRow(tensor.side, clamp(slot, live_->begin, live_->end - 1));
    const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2) + firstChannel_;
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
  if (pairTable_) return {dtype, {lookUpPairs(tile, channelTile)}};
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
  const TensorLayout array = arrayOf(tensor, which);
  const FloatType type = *array.scaleType;
  const int size = bytesOf(type);
  // The layout is a sum over digits, so the part known now can be an immediate.
  const I32 token = firstToken_ + tile * kTile;
  const bool apart = array.groupTokens == 1 || constantOf(laneToken);
  const I32 ofLane = array.groupOf<I32>(apart ? laneToken : token + laneToken, laneChannel) * size;
  const I32 ofTile = array.groupOf<I32>(apart ? token : I32(0), 0) * size;
  const int known = array.scaleByte(0, channel);
  std::vector<ParameterPair> result;
  if (size == 1 && pairs % 2 != 0) {
    for (int i = 0; i < pairs; ++i) {
      const I32 byte = ofLane + ofTile + (known + 2 * i);
      const I32 word = loadWord(page_ + (byte & ~3)) >> ((byte & 2) * 8);
      result.push_back(
          {widened(type), {widenPair(pass_.team.target, type, word, 0)}, type == FloatType::E4M3});
    }
    return result;
  }
  const Words words = widenAll(pass_.team.target, type,
                               loadWords(page_ + ofLane + ofTile + known, pairs * size / 2));
  const int perPair = bytesOf(widened(type)) / 2;
  for (auto at = words.begin(); at != words.end(); at += perPair) {
    result.push_back({widened(type), Words(at, at + perPair), type == FloatType::E4M3});
  }
  return result;
}

Words Tiles::wordsOfPage(const TensorLayout& array) const {
  const int bytes = array.tokenGroups * array.channelGroups * bytesOf(*array.scaleType);
  constexpr int kVectorBytes = 16;
  Words words;
  for (int first = 0; first < bytes; first += kLanes * kVectorBytes) {
    I32 mine = pass_.team.lane * kVectorBytes;
    if (first + kLanes * kVectorBytes > bytes) mine = min(mine, bytes - first - kVectorBytes);
    llvm::append_range(words,
                       loadWords(page_ + mine + (array.scalesByte + first), kVectorBytes / 4));
  }
  return widenAll(pass_.team.target, *array.scaleType, words);
}

// Groups outside the live slots may hold any bits, so a lane that would load one loads a live group
// instead.
Words Tiles::wordsOfLiveGroups(const TensorLayout& array) const {
  const FloatType type = *array.scaleType;
  const int tokensAtOnce = tensor.groupTokens == 1 ? kTile : 1;
  const I32 lane = pass_.team.lane;
  Words words;
  for (int tile = 0; tile < count; tile += tilesPerRun()) {
    const I32 slot =
        clamp(first_ + lane % tokensAtOnce + tile * kTile, live_->begin, live_->end - 1);
    for (int first = 0; first < tensor.channelGroups; first += kLanes / tokensAtOnce) {
      const I32 channel =
          min(lane / tokensAtOnce + first, tensor.channelGroups - 1) * tensor.groupChannels;
      const I32 byte = array.scaleByte<I32>(firstToken_ + (slot - first_), channel);
      switch (bytesOf(type)) {
        case 1:
          words.push_back(widenPair(pass_.team.target, type, loadByte(page_, byte), 0));
          break;
        case 2: words.push_back(loadHalf(page_ + byte)); break;
        default: words.push_back(loadWord(page_ + byte));
      }
    }
  }
  return words;
}

ScaleWords Tiles::scalesInOperand() const {
  ScaleWords scales;
  const auto add = [&](const TensorLayout& array) {
    llvm::append_range(scales[widened(*array.scaleType)],
                       live_ ? wordsOfLiveGroups(array) : wordsOfPage(array));
  };
  if (scaling() != Scaling::Columns) return scales;
  add(tensor);
  if (hasOffsets() && dtype == FloatType::BF16) add(tensor.offsets());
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
  return {pair.type, {pair.words[0] & (mask(0, 0xffff) | mask(1, ~0xffff))}, pair.isShort};
}

Bool Tiles::anyLive(int tile, int tiles) const {
  if (!live_) return true;
  return (first_ + tile * kTile < live_->end) & (first_ + (tile + tiles) * kTile > live_->begin);
}

int Tiles::tilesPerRun(Parameter which) const {
  const int tokens = arrayOf(tensor, which).groupTokens;
  return coded && tokens > 1 ? std::gcd(count, tokens / kTile) : 1;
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
  if (pair.isShort) return {packLoosely(dtype, pair[0], pair[1])};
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

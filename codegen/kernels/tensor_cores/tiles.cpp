#include "codegen/kernels/tensor_cores/tiles.h"

#include <cmath>
#include <numeric>

#include "codegen/kernels/codec.h"

namespace kvx::ir {
namespace {

int mantissaBits(FloatType type) { return type == FloatType::F16 ? 10 : 7; }
int bias(FloatType type) { return type == FloatType::F16 ? 15 : 127; }
int inBothHalves(unsigned half) { return static_cast<int>(half * 0x10001U); }

bool isTable(const TensorSpec& spec) { return spec.format && spec.format->levels == Levels::Table; }

// Entries are staged with their largest magnitude near 1.
int tableExponent(const std::vector<float>& table) {
  const float largest = std::max(std::abs(table.front()), std::abs(table.back()));
  return largest > 0 ? std::ilogb(largest) : 0;
}

}  // namespace

// A masked code is a subnormal wherever it lies in its byte, so it is not moved.
int TileKind::shift(int channelTile, int rowHalf) const {
  return tensor.slotOf(0, channelTile, rowHalf, 0) % tensor.slotsPerByte * tensor.bits;
}

int TileKind::exponent(int channelTile, int rowHalf) const {
  if (!coded || !tensor.spec->format) return 0;
  if (isTable(*tensor.spec)) return tableExponent(tensor.spec->format->table);
  if (const auto minifloat = minifloatOf(*tensor.spec)) return bias(dtype) - minifloat->bias;
  return bias(dtype) + mantissaBits(dtype) - 1 - shift(channelTile, rowHalf);
}

int TileKind::headroom() const {
  if (dtype == FloatType::F16) return 14;
  // bf16 has range to spare, except that its subnormals must be lifted into fp32's normals.
  return exponent(0, 0) > 100 && !isTable(*tensor.spec) ? 80 : 0;
}

I32 TileKind::headroom(const Header& header) const {
  if (scaling() != Scaling::Columns) return headroom();
  const I32 left = headroom() - 1 - exponentOf(header.largestScale(tensor.side));
  return dtype == FloatType::F16 ? clamp(left, -10, 14) : clamp(left, -100, 96);
}

void stageLevelTable(const StepContext& context, Side side, Address to) {
  const TensorSpec& spec = *context.layout[side].spec;
  if (!spec.format || !isTable(spec)) return;
  const std::vector<float>& table = spec.format->table;
  context.team.eachThread(1 << spec.bits, [&](I32 code) {
    F32 level = 0.0F;
    for (int i = 0; i < std::ssize(table); ++i) {
      level = select(code == i, F32(std::ldexp(table[i], -tableExponent(table))), level);
    }
    const FloatType dtype = context.layer.dtype;
    store(to + code * 4, pack(dtype, level, level - roundTo(dtype, level)));
  });
}

Tiles::Tiles(const Step& step, Side side, int count, Address page, I32 firstToken,
             Address levelTable)
    : TileKind(step.layout[side], step.layer.dtype, true),
      count(count),
      step_(step),
      quad_(step.team),
      page_(page),
      levelTable_(levelTable),
      firstToken_(firstToken) {}

Tiles::Tiles(const Step& step, Side side, int count)
    : TileKind(step.layout[side], step.layer.dtype, false),
      count(count),
      step_(step),
      quad_(step.team) {}

void Tiles::restrict(I32 first, const Slots& live) {
  first_ = first;
  live_ = live;
}

I32 Tiles::word(int strip, int index) {
  const int first = index / tensor.vectorWords * tensor.vectorWords;
  Words& vector = loaded_[{strip, first}];
  if (vector.empty()) {
    const I32 mine = tensor.wordByte<I32>(firstToken_ / tensor.stripTokens, step_.team.lane, 0);
    const int further = tensor.wordByte(strip, 0, first) - tensor.wordByte(0, 0, 0);
    vector = loadWords(page_ + mine + further, tensor.vectorWords);
  }
  return vector[index - first];
}

// `width` bits from `bit` of both strings, moved to bit `to` of each half.
I32 Tiles::field(int strip, int bit, int width, int to) {
  const int here = std::min(width, 16 - bit % 16);
  const I32 source = word(strip, bit / 16);
  const I32 moved = bit % 16 >= to ? source >> (bit % 16 - to) : source << (to - bit % 16);
  const I32 part = moved & inBothHalves(((1U << here) - 1) << to);
  return here == width ? part : part | field(strip, bit + here, width - here, to + here);
}

I32 Tiles::levels(int tile, int channelTile, int rowHalf, int columnHalf) {
  const int stripTiles = tensor.stripTokens / kTile;
  const int strip = tile / stripTiles;
  const int bits = tensor.bits;
  const int bit = tensor.slotOf(tile % stripTiles, channelTile, rowHalf, columnHalf) * bits;
  if (!tensor.spec->format) return word(strip, bit / 16);
  if (isTable(*tensor.spec)) return field(strip, bit, bits, 2);  // byte offsets into the table
  if (const auto minifloat = minifloatOf(*tensor.spec)) {
    const int to = mantissaBits(dtype) - minifloat->mantissaBits;
    if (to == 8) return field(strip, bit, 8, 8);
    return field(strip, bit, 7, to) | field(strip, bit + 7, 1, 15);
  }
  const int to = shift(channelTile, rowHalf);
  const I32 codes = field(strip, bit, bits, to);
  if (tensor.spec->format->levels == Levels::Uniform) return codes;
  return pairAdd(dtype, codes, inBothHalves(0x8000U | 1U << (bits - 1 + to)));
}

I32 Tiles::exactPair(int tile, int tokenHalf, int block) {
  const int perSpan = tensor.span / 8;
  const int span = block / perSpan;
  Words& pairs = loaded_[{2 * tile + tokenHalf, span}];
  if (pairs.empty()) {
    const I32 slot = first_ + quad_.g + (tile * kTile + tokenHalf * 8);
    const Address row = step_.exactRow(tensor.side, clamp(slot, live_->begin, live_->end - 1));
    const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
    const int first = span * tensor.span;
    pairs = first + tensor.span <= tensor.dim
                ? loadChannels(tensor, row + mine * 2, first, tensor.span / 4, true)
                : loadChannels(tensor, row, mine + first, tensor.span / 4, false);
  }
  return pairs[block % perSpan];
}

std::vector<Fragment> Tiles::fragments(int tile, int channelTile) {
  const bool keys = tensor.side == kKeys;
  const bool mayNotBeFinite = !tensor.spec->format || minifloatOf(*tensor.spec);
  Fragment a;
  for (int i = 0; i < 4; ++i) {
    const int rowHalf = i % 2;
    const int columnHalf = i / 2;
    if (!coded) {
      a[i] = keys ? exactPair(tile, rowHalf, 2 * channelTile + columnHalf)
                  : transpose(exactPair(tile, columnHalf, 2 * channelTile + rowHalf));
      continue;
    }
    a[i] = levels(tile, channelTile, rowHalf, columnHalf);
    if (!keys && mayNotBeFinite) a[i] = liveOnly({dtype, {a[i]}}, tile, columnHalf).words[0];
  }
  if (!coded || !isTable(*tensor.spec)) return {a};
  Fragment rounded;
  Fragment error;
  for (int i = 0; i < 4; ++i) {
    const I32 low = loadWord(levelTable_ + (a[i] & 0xffff));
    const I32 high = loadWord(levelTable_ + (a[i] >> 16));
    rounded[i] = (low & 0xffff) | (high << 16);
    error[i] = (low >> 16) | (high & ~0xffff);
  }
  return {rounded, error};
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

I32 splitPair(FloatType dtype, F32 low, F32 high, Bool oddColumn) {
  const I32 rounded = pack(dtype, low, high);
  const I32 error = pack(dtype, low - unpack(dtype, rounded, 0), high - unpack(dtype, rounded, 1));
  return select(oddColumn, error, rounded);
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

I32 pairOfOnes(FloatType dtype) {
  return inBothHalves(static_cast<unsigned>(bias(dtype)) << mantissaBits(dtype));
}

Accumulator zeros() { return {0.0F, 0.0F, 0.0F, 0.0F}; }

}  // namespace kvx::ir

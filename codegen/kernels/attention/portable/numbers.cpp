#include "codegen/kernels/attention/portable/numbers.h"

#include <cmath>
#include <numeric>

#include "codegen/kernels/attention/bare_levels.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/code_strings.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

constexpr int kHalfMantissaBits = 10;
constexpr int kHalfBias = 15;
constexpr int kFloatMantissaBits = 23;

// Where a byte holds several codes, rows g and g + 8 are masked out of the same shifted word.
int subnormalShift(const TensorLayout& tensor, const CodePlace<int>& place) {
  return tensor.codesPerByte > 1 ? place.index % 2 * tensor.bits : 0;
}

class Decoder {
 public:
  Decoder(const Pass& pass, Side side, const CodedPage& from)
      : tensor_(pass.layout[side]),
        dtype_(pass.layer.dtype),
        widensHalves_(pass.team.target.widensHalves),
        hiddenZero_(pass.arguments.rows >> 31),
        from_(from),
        shift_(laneShift(tensor_, pass.team.lane)),
        strings_(tensor_, from.page + firstWordByte(pass.team.lane), Access::Streaming),
        scales_(arrayOf(tensor_, pass.layout.tokens)) {
    if (tensor_.offsetType) offsets_ = arrayOf(tensor_.offsets(), pass.layout.tokens);
    if (tensor_.meanType) means_ = arrayOf(tensor_.means(), pass.layout.tokens);
    if (from.fetchedTokens == 0) return;
    // The loads that this makes are never used.
    for (const auto [word, early] : llvm::zip_equal(load(from.fetchedTokens), from.fetched))
      *word = early;
  }

  std::vector<I32*> load(int tokens) {
    for (const int token : laneTokens(tensor_, tokens)) {
      for (const int channel : laneChannels(tensor_, tensor_.paddedDim)) (*this)(token, channel);
    }
    std::vector<I32*> words;
    for (auto* vectors : {&strings_.loaded(), &parameters_}) {
      for (Words& vector : llvm::make_second_range(*vectors)) {
        for (I32& word : vector) words.push_back(&word);
      }
    }
    return words;
  }

  F32 operator()(int token, int channel) {
    const auto [number, exponent] = level(tensor_.place(token, channel));
    const F32 scale = tensor_.scaleType ? parameter(scales_, token, channel) : 1.0F;
    std::optional<F32> offset;
    if (tensor_.offsetType) {
      offset = parameter(*offsets_, token, channel);
    }
    // A power of two or a centre is folded into parameters that many numbers share, unless that
    // could overflow.
    const bool folds = tensor_.scaleType.value_or(FloatType::F16) == FloatType::F16;
    F32 x = folds ? number : number * std::ldexp(1.0F, exponent);
    if (const float centre = -centreOf(*tensor_.spec); centre != 0) {
      if (folds) {
        offset = offset ? fma(scale, centre, *offset) : scale * centre;
      } else {
        x = x + centre;
      }
    }
    const F32 factor = folds ? scale * std::ldexp(1.0F, exponent) : scale;
    const F32 value = offset ? fma(x, factor, *offset) : x * factor;
    return means_ ? value + parameter(*means_, token, channel) : value;
  }

  F32 part(Part which, int token, int channel) {
    if (which == Part::Scale) return parameter(scales_, token, channel);
    const CodePlace<int> place = tensor_.place(token, channel);
    if (which == Part::PairOfLevels)
      return fromBits(bareLevels(tensor_, strings_, place, hiddenZero_));
    const bool mirrors = tensor_.side == kValues && isMirrored(token);
    if (!widensHalves_) return codeInMantissa(place, mirrors);
    const int shift = subnormalShift(tensor_, place);
    const I32 pair = strings_.field(place.strip, place.index * tensor_.bits, tensor_.bits, shift);
    return unpack(FloatType::F16, mirrors ? pair ^ inBothHalves(topCode() << shift) : pair,
                  place.element);
  }

 private:
  // A code's level, but for any centre, is number * 2^exponent.
  struct Level {
    F32 number;
    int exponent = 0;
  };

  [[nodiscard]] I32 firstWordByte(I32 lane) const {
    const I32 chunk = from_.corner.channel / chunkChannels(tensor_);
    const int chunkWords = tensor_.stripWords * chunkChannels(tensor_) / tensor_.paddedDim;
    return tensor_.wordByte<I32>(from_.corner.token / tensor_.stripTokens, lane, 0) +
           chunk * (chunkWords * 4 * kLanes);
  }

  Level level(const CodePlace<int>& place) {
    const int bit = place.index * tensor_.bits;
    const auto widened = [&](I32 pair) { return unpack(FloatType::F16, pair, place.element); };
    const auto whole = [&](I32 pair) { return place.element == 0 ? pair & 0xffff : pair >> 16; };
    if (!tensor_.spec->format) {
      return {unpack(dtype_, strings_.word(place.strip, bit / 16), place.element)};
    }
    if (const auto minifloat = minifloatOf(*tensor_.spec)) {
      const int shift = kHalfMantissaBits - minifloat->mantissaBits;
      return {widened(strings_.minifloats(place.strip, bit, shift)), kHalfBias - minifloat->bias};
    }
    if (hasTable(*tensor_.spec)) {
      const I32 offset = whole(strings_.field(place.strip, bit, tensor_.bits, 2));
      return {loadFloat(from_.levelTable + offset), tableExponent(*tensor_.spec)};
    }
    if (!widensHalves_ || tensor_.scaleType.value_or(FloatType::F16) != FloatType::F16) {
      return {codeInMantissa(place, /*mirrors=*/false)};
    }
    // One mask makes two subnormals, wherever in their bytes the codes lie.
    const int shift = place.index % tensor_.codesPerByte * tensor_.bits;
    return {widened(strings_.field(place.strip, bit, tensor_.bits, shift)),
            kHalfBias + kHalfMantissaBits - 1 - shift};
  }

  [[nodiscard]] int topCode() const { return (1 << tensor_.bits) - 1; }

  // Converting an integer takes some GPUs eight times as long as this.
  F32 codeInMantissa(const CodePlace<int>& place, bool mirrors) {
    const int bit = place.index * tensor_.bits;
    const bool straddles = bit % 16 + tensor_.bits > 16;
    const int at = straddles ? 0 : bit % 16;
    const I32 pair = straddles ? strings_.field(place.strip, bit, tensor_.bits, 0)
                               : strings_.word(place.strip, bit / 16);
    const I32 code = (pair >> 16 * place.element) & (topCode() << at);
    const F32 leading = std::ldexp(1.0F, kFloatMantissaBits - at);
    return fromBits(code ^ (bitsOf(leading) | (mirrors ? topCode() << at : 0))) - leading;
  }

  // One kind of parameter, as the scales of `layout`.
  struct Array {
    TensorLayout layout;
    int alignment;  // the largest number that divides the index of every lane's first group
  };

  [[nodiscard]] Array arrayOf(const TensorLayout& layout, int pageTokens) const {
    int groups = 16;
    for (int token = 0; token < pageTokens; token += kTile) {
      groups = std::gcd(groups, layout.groupOf(token, 0));
    }
    for (int channel = 0; channel < layout.paddedDim; channel += chunkChannels(tensor_)) {
      groups = std::gcd(groups, layout.groupOf(0, channel));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [token, channel] = laneShift(layout, lane);
      groups = std::gcd(groups, layout.groupOf(token, channel));
    }
    return {layout, groups};
  }

  // The layout is a sum over digits, so the part known now can be an immediate. The tokens that are
  // sure to share a group across tokens are a run.
  F32 parameter(const Array& array, int token, int channel) {
    const TensorLayout& layout = array.layout;
    const FloatType type = *layout.scaleType;
    const int runTokens = std::gcd(2 * kTile, layout.groupTokens);
    const int run = layout.groupTokens > 1 ? token / runTokens * runTokens : 0;
    const int size = bytesOf(type);
    const int byte = layout.groupOf(layout.groupTokens > 1 ? 0 : token, channel) * size;
    const int width = std::min(16, array.alignment * size);
    const int further = layout.scalesByte + byte / width * width;
    Words& words = parameters_[{run, further}];
    if (words.empty()) {
      const I32 first = layout.groupOf(from_.corner.token + shift_.token + run,
                                       from_.corner.channel + shift_.channel) *
                        size;
      words = width < 4 ? Words{loadHalf(from_.page + first + further, Access::Streaming)}
                        : loadWords(from_.page + first + further, width / 4, Access::Streaming);
    }
    const I32 word = words[byte % width / 4];
    if (size == 1) return fromByte(type, (word >> (byte % width % 4 * 8)) & 0xff);
    return type == FloatType::F32 ? fromBits(word) : unpack(type, word, byte % 4 / 2);
  }

  const TensorLayout& tensor_;
  FloatType dtype_;
  bool widensHalves_;
  I32 hiddenZero_;
  CodedPage from_;
  Cell<I32> shift_;
  CodeStrings strings_;
  Array scales_;
  std::optional<Array> offsets_, means_;
  std::map<std::pair<int, int>, Words> parameters_;
};

}  // namespace

std::vector<int> laneTokens(const TensorLayout& tensor, int tokens) {
  std::vector<int> mine;
  for (int token = 0; token < tokens; ++token) {
    if (tensor.place(token, 0).lane == 0) mine.push_back(token);
  }
  return mine;
}

std::vector<int> laneChannels(const TensorLayout& tensor, int channels) {
  std::vector<int> mine;
  for (int channel = 0; channel < channels; ++channel) {
    if (tensor.place(0, channel).lane == 0) mine.push_back(channel);
  }
  return mine;
}

// A chunk is long enough to have several loads in flight.
int chunkChannels(const TensorLayout& tensor) {
  if (tensor.side == kValues || tensor.stripTokens > kTile) return tensor.paddedDim;
  for (int channels = 64; channels < tensor.paddedDim; channels += tensor.span) {
    const bool wholeVectors = channels * tensor.bits % (64 * tensor.vectorWords) == 0;
    const bool fitsGroups =
        channels % tensor.groupChannels == 0 || tensor.groupChannels % channels == 0;
    if (tensor.paddedDim % channels == 0 && wholeVectors && fitsGroups) return channels;
  }
  return tensor.paddedDim;
}

Numbers codedNumbers(const Pass& pass, Side side, const CodedPage& from) {
  return Decoder(pass, side, from);
}

Words fetchCoded(const Pass& pass, Side side, Address page, I32 firstToken, int tokens) {
  // The numbers are dropped, so any table of levels will do.
  Decoder decoder(pass, side, {page, Address::shared(0), {firstToken, 0}});
  Words words;
  for (const I32* word : decoder.load(tokens)) words.push_back(*word);
  return words;
}

Numbers codedParts(const Pass& pass, Side side, const CodedPage& from, Part part) {
  return [decoder = Decoder(pass, side, from), part](int token, int channel) mutable {
    return decoder.part(part, token, channel);
  };
}

float codeUnit(const Target& target, const TensorLayout& tensor, int token, int channel) {
  if (!target.widensHalves) return 1;
  const int shift = subnormalShift(tensor, tensor.place(token, channel));
  return std::ldexp(1.0F, kHalfBias + kHalfMantissaBits - 1 - shift);
}

Numbers exactNumbers(const Pass& pass, Side side, const Cell<I32>& corner, const Slots& live) {
  std::map<std::pair<int, int>, Words> loaded;
  return [=, &pass](int token, int channel) mutable {
    const TensorLayout& tensor = pass.layout[side];
    const Cell<I32> shift = laneShift(tensor, pass.team.lane);
    // Two lanes' values alternate within a run of channels, which both load.
    const I32 parity = side == kValues ? shift.channel % 2 : I32(0);
    const int first = channel / tensor.span * tensor.span;
    Words& pairs = loaded[{token, first}];
    if (pairs.empty()) {
      const I32 slot = clamp(corner.token + shift.token + token, live.begin, live.end - 1);
      pairs = loadChannels(tensor, pass.source.exactRow(side, slot),
                           corner.channel + (shift.channel - parity) + first, tensor.span / 4,
                           tensor.dim == tensor.paddedDim);
    }
    return unpack(pass.layer.dtype, pairs[(channel - first) / 2] >> (parity * 16), channel % 2);
  };
}

}  // namespace kvx::ir

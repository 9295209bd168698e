#include "codegen/layout/codec.h"

#include <cmath>
#include <limits>

namespace kvx::ir {
namespace {

constexpr Minifloat kE4M3{8, 3, 7, 448};

F32 minifloatLevel(const Minifloat& type, I32 code) {
  const int sign = 1 << (type.bits - 1);
  const I32 exponent = max((code & (sign - 1)) >> type.mantissaBits, 1);
  const I32 steps = (code & (sign - 1)) - ((exponent - 1) << type.mantissaBits);
  const F32 magnitude = toFloat(steps) * powerOfTwo(exponent - (type.bias + type.mantissaBits));
  return fromBits(bitsOf(magnitude) | ((code & sign) << (32 - type.bits)));
}

I32 nearestMinifloat(const Minifloat& type, F32 level) {
  const F32 magnitude = min(abs(level), type.largest);
  const I32 exponent = max(exponentOf(magnitude), 1 - type.bias);
  const I32 steps = truncate(roundEven(magnitude * powerOfTwo(type.mantissaBits - exponent)));
  return (((exponent + (type.bias - 1)) << type.mantissaBits) + steps) |
         ((bitsOf(level) >> (32 - type.bits)) & (1 << (type.bits - 1)));
}

I32 nearestEntry(const Format& format, F32 level) {
  const std::vector<float>& table = format.table;
  I32 code = 0;
  for (int i = 1; i < std::ssize(table); ++i) {
    // The largest float that takes the lower level, so that the comparison in f32 is the exact one.
    const double middle = (static_cast<double>(table[i - 1]) + table[i]) / 2;
    const auto near = static_cast<float>(middle);
    const bool takesUpper = near > middle || (near == middle && format.tiesUp);
    const float last = takesUpper ? std::nextafter(near, table[i - 1]) : near;
    // Vulkan may flush a subnormal to zero.
    code = select(middle == 0 && format.tiesUp ? !(level < 0.0F) : level > last, I32(i), code);
  }
  return code;
}

}  // namespace

std::optional<Minifloat> minifloatOf(const TensorSpec& tensor) {
  switch (tensor.format ? tensor.format->levels : Levels::Uniform) {
    case Levels::E4M3: return kE4M3;
    case Levels::E5M2: return Minifloat{8, 2, 15, 57344};
    case Levels::E2M1: return Minifloat{4, 1, 1, 6};
    default: return std::nullopt;
  }
}

float centreOf(const TensorSpec& tensor) {
  const auto half = static_cast<float>(1 << (tensor.bits - 1));
  switch (tensor.format ? tensor.format->levels : Levels::Uniform) {
    case Levels::Centered: return half;
    case Levels::Symmetric: return half - 0.5F;
    default: return 0;
  }
}

F32 levelOf(const TensorSpec& tensor, FloatType dtype, I32 code) {
  if (!tensor.format) return unpack(dtype, code, 0);
  if (const auto minifloat = minifloatOf(tensor)) return minifloatLevel(*minifloat, code);
  if (tensor.format->levels != Levels::Table) return toFloat(code) - centreOf(tensor);
  const std::vector<float>& table = tensor.format->table;
  F32 level = table[0];
  for (int i = 1; i < std::ssize(table); ++i) level = select(code == i, F32(table[i]), level);
  return level;
}

I32 nearestCode(const TensorSpec& tensor, F32 level) {
  level = select(isNan(level), F32(0.0F), level);
  if (const auto minifloat = minifloatOf(tensor)) return nearestMinifloat(*minifloat, level);
  if (tensor.format->levels == Levels::Table) return nearestEntry(*tensor.format, level);
  const float centre = centreOf(tensor);
  const F32 inRange = min(max(level, -centre), static_cast<float>((1 << tensor.bits) - 1) - centre);
  if (tensor.format->levels != Levels::Symmetric) return truncate(roundEven(inRange) + centre);
  const F32 nearest = roundEven(inRange);  // a whole number, which lies between two levels
  return truncate(nearest + centre + select(inRange < nearest, F32(-0.5F), F32(0.5F)));
}

I32 toByte(FloatType type, F32 number) {
  if (type == FloatType::E4M3) return nearestMinifloat(kE4M3, number);
  return clamp(((bitsOf(number) & 0x7fffffff) + 0x7fffff) >> 23, 1, 254);
}

F32 fromByte(FloatType type, I32 byte) {
  return type == FloatType::E4M3 ? minifloatLevel(kE4M3, byte) : fromBits(byte << 23);
}

F32 roundParameter(FloatType type, F32 number) {
  if (bytesOf(type) == 1) return fromByte(type, toByte(type, number));
  return type == FloatType::F32 ? number : roundTo(type, saturate(type, number));
}

I32 loadByte(Address from, I32 byte, Access access) {
  return (loadWords(from + (byte & ~3), 1, access)[0] >> (byte % 4 * 8)) & 0xff;
}

F32 loadScale(const TensorLayout& tensor, Address page, I32 token, I32 channel) {
  const FloatType type = *tensor.scaleType;
  const I32 byte = tensor.scaleByte(token, channel);
  return bytesOf(type) == 1 ? fromByte(type, loadByte(page, byte)) : loadNumber(type, page + byte);
}

float largestFinite(FloatType type) {
  if (type == FloatType::F16) return 65504;
  return type == FloatType::BF16 ? 0x1.fep127F : std::numeric_limits<float>::max();
}

F32 saturate(FloatType type, F32 number) {
  return min(max(number, -largestFinite(type)), largestFinite(type));
}

I32 loadCode(const TensorLayout& tensor, Address page, I32 token, I32 channel) {
  const CodePlace<I32> place = tensor.place(token, channel);
  const auto halfWord = [&](I32 word) {
    const I32 both = loadWord(page + tensor.wordByte(place.strip, place.lane, word));
    return (both >> (place.element * 16)) & 0xffff;
  };
  const I32 bit = place.index * tensor.bits;
  I32 string = halfWord(bit / 16);
  if (16 % tensor.bits != 0) {
    string = string | (halfWord(min(bit / 16 + 1, tensor.stripWords - 1)) << 16);
  }
  return (string >> (bit % 16)) & ((1 << tensor.bits) - 1);
}

F32 decode(const TensorLayout& tensor, FloatType dtype, Address page, I32 token, I32 channel) {
  const F32 level = levelOf(*tensor.spec, dtype, loadCode(tensor, page, token, channel));
  if (!tensor.scaleType) return level;
  const auto of = [&](const TensorLayout& array) { return loadScale(array, page, token, channel); };
  const F32 value =
      tensor.offsetType ? fma(of(tensor), level, of(tensor.offsets())) : of(tensor) * level;
  return saturate(FloatType::F32, tensor.meanType ? value + of(tensor.means()) : value);
}

}  // namespace kvx::ir

#include "codegen/layout/codec.h"

#include <limits>

namespace kvx::ir {
namespace {

F32 minifloatLevel(const Minifloat& type, I32 code) {
  const I32 exponent = max((code & 0x7f) >> type.mantissaBits, 1);
  const I32 steps = (code & 0x7f) - ((exponent - 1) << type.mantissaBits);
  const F32 magnitude = toFloat(steps) * powerOfTwo(exponent - (type.bias + type.mantissaBits));
  return fromBits(bitsOf(magnitude) | ((code & 0x80) << 24));
}

F32 levelOf(const TensorSpec& tensor, FloatType dtype, I32 code) {
  if (!tensor.format) return unpack(dtype, code, 0);
  if (const auto minifloat = minifloatOf(tensor)) return minifloatLevel(*minifloat, code);
  if (tensor.format->levels == Levels::Uniform) return toFloat(code);
  if (tensor.format->levels == Levels::Centered) return toFloat(code - (1 << (tensor.bits - 1)));
  const std::vector<float>& table = tensor.format->table;
  F32 level = table[0];
  for (int i = 1; i < std::ssize(table); ++i) level = select(code == i, F32(table[i]), level);
  return level;
}

}  // namespace

std::optional<Minifloat> minifloatOf(const TensorSpec& tensor) {
  if (tensor.format && tensor.format->levels == Levels::E4M3) return Minifloat{3, 7, 448};
  if (tensor.format && tensor.format->levels == Levels::E5M2) return Minifloat{2, 15, 57344};
  return std::nullopt;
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
  const I32 group = tensor.groupOf(token, channel);
  const auto parameter = [&](FloatType type, int firstByte) {
    return loadNumber(type, page + (group * bytesOf(type) + firstByte));
  };
  const F32 scale = parameter(*tensor.scaleType, tensor.scalesByte);
  if (!tensor.offsetType) return saturate(FloatType::F32, scale * level);
  return saturate(FloatType::F32,
                  fma(scale, level, parameter(*tensor.offsetType, tensor.offsetsByte)));
}

}  // namespace kvx::ir

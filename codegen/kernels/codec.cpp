#include "codegen/kernels/codec.h"

#include <cmath>
#include <limits>

#include "codegen/builder/kernel.h"
#include "dsl/kvx_dialect.h"

namespace kvx::ir {
namespace {

float topOf(const TensorSpec& tensor) { return static_cast<float>((1 << tensor.bits) - 1); }

std::vector<F32> run(mlir::Region& region, const std::vector<F32>& arguments, FloatType dtype,
                     Bool fitsF16) {
  return inlineRegion(region, arguments, [&](mlir::Operation& op, mlir::ValueRange operands) {
    if (auto round = mlir::dyn_cast<RoundOp>(op)) {
      const FloatType type = round.getTarget().isBF16() ? FloatType::BF16 : FloatType::F16;
      return roundTo(type, F32(operands[0])).value;
    }
    if (mlir::isa<NarrowOp>(op)) {
      const F32 wide(operands[0]);
      return dtype == FloatType::F16 ? select(fitsF16, roundTo(dtype, wide), wide).value
                                     : wide.value;
    }
    return mlir::Value();
  });
}

I32 nearestMinifloat(const Minifloat& type, F32 level) {
  const F32 magnitude = min(abs(level), type.largest);
  const I32 exponent = max(exponentOf(magnitude), 1 - type.bias);
  const I32 steps = truncate(roundEven(magnitude * powerOfTwo(type.mantissaBits - exponent)));
  return (((exponent + (type.bias - 1)) << type.mantissaBits) + steps) |
         ((bitsOf(level) >> 24) & 0x80);
}

F32 minifloatLevel(const Minifloat& type, I32 code) {
  const I32 exponent = max((code & 0x7f) >> type.mantissaBits, 1);
  const I32 steps = (code & 0x7f) - ((exponent - 1) << type.mantissaBits);
  const F32 magnitude = toFloat(steps) * powerOfTwo(exponent - (type.bias + type.mantissaBits));
  return fromBits(bitsOf(magnitude) | ((code & 0x80) << 24));
}

I32 nearestEntry(const std::vector<float>& table, F32 level) {
  I32 code = 0;
  for (int i = 1; i < std::ssize(table); ++i) {
    // The midpoint is rounded down, so that the comparison in f32 is the exact one.
    const double exact = (static_cast<double>(table[i - 1]) + table[i]) / 2;
    const auto near = static_cast<float>(exact);
    const float middle = near > exact ? std::nextafter(near, table[i - 1]) : near;
    code = select(level > middle, I32(i), code);
  }
  return code;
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

I32 loadCode(const TensorLayout& tensor, Address page, I32 token, I32 channel) {
  const CodePlace<I32> place = tensor.place(token, channel);
  const auto halfWord = [&](I32 word) {
    const I32 both = loadWord(page + tensor.wordByte(place.strip, place.lane, word));
    return (both >> (place.element * 16)) & 0xffff;
  };
  const I32 bit = place.slot * tensor.bits;
  I32 string = halfWord(bit / 16);
  if (16 % tensor.bits != 0) {
    string = string | (halfWord(min(bit / 16 + 1, tensor.stripWords - 1)) << 16);
  }
  return (string >> (bit % 16)) & ((1 << tensor.bits) - 1);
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

GroupParameters parametersOf(const TensorSpec& tensor, FloatType dtype, const Range& range) {
  // From 65520 on, fp16 rounds to infinity.
  const Bool fitsF16 = range.max - range.min < 65520.0F;
  const std::vector<F32> results =
      run(*tensor.format->parameters, {range.min, range.max, range.peak, topOf(tensor)}, dtype,
          fitsF16);
  return {results[0], results.size() > 1 ? results[1] : F32(0.0F), fitsF16};
}

F32 saturate(FloatType type, F32 number) {
  return min(max(number, -largestFinite(type)), largestFinite(type));
}

I32 encode(const TensorSpec& tensor, FloatType dtype, F32 value, const GroupParameters& group) {
  if (!tensor.format) return pack(dtype, value, 0.0F);
  const Format& format = *tensor.format;
  std::vector<F32> arguments{value};
  if (format.scaleType) arguments.push_back(group.scale);
  if (format.offsetType) arguments.push_back(group.offset);
  arguments.emplace_back(topOf(tensor));
  const F32 result = run(*format.encode, arguments, dtype, group.fitsF16)[0];
  if (format.levels == Levels::Uniform || format.levels == Levels::Centered) {
    return truncate(min(max(result, 0.0F), topOf(tensor)));
  }
  const F32 level = select(isNan(result), F32(0.0F), result);
  if (const auto minifloat = minifloatOf(tensor)) return nearestMinifloat(*minifloat, level);
  return nearestEntry(format.table, level);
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

#include "codegen/kernels/attention/tensor_cores/gain.h"

#include <cmath>
#include <limits>

namespace kvx::ir {
namespace {

// How far the gain's exponent falls at a time. fp16 has little range to spare, and bf16 has much.
int stepOf(FloatType dtype) { return dtype == FloatType::F16 ? 2 : 16; }
int lowestGain(FloatType dtype) { return dtype == FloatType::F16 ? -10 : -96; }

// In bf16 the gain starts one step above the headroom, to make up for small scales.
int highestGain(const TileKind& kind) {
  const bool lifts = kind.scaling() == Scaling::Columns && kind.dtype == FloatType::BF16;
  return kind.headroom() + (lifts ? stepOf(kind.dtype) : 0);
}

}  // namespace

std::optional<F32> largestMagnitude(const Target& target, const ScaleWords& scales) {
  std::optional<F32> largest;
  const auto add = [&](F32 number) { largest = largest ? max(*largest, number) : number; };
  for (const auto& [type, words] : scales) {
    if (type == FloatType::F32) {
      for (const I32 word : words) add(abs(fromBits(word)));
      continue;
    }
    // Read as a float, a pair is its high half to within an ulp.
    if (type == FloatType::BF16 && !target.hasBf16Arithmetic) {
      for (const I32 word : words) add(max(abs(fromBits(word)), abs(fromBits(word << 16))));
      continue;
    }
    I32 pair = words.front();
    for (const I32 word : llvm::drop_begin(words)) pair = pairMax(type, pair, word);
    add(max(abs(unpack(type, pair, 0)), abs(unpack(type, pair, 1))));
  }
  return largest;
}

RunningGain::RunningGain(const TileKind& kind)
    : dtype_(kind.dtype),
      exponent_(highestGain(kind)),
      largestSafe_(std::ldexp(1.0F, kind.headroom() - highestGain(kind))) {}

void RunningGain::makeRoomFor(std::optional<F32> largestScale,
                              llvm::function_ref<void(float)> rescale) {
  if (!largestScale) return;
  const int step = stepOf(dtype_);
  loopWhile([&] { return anyLane(needsRoomFor(largestScale)); },
            [&] {
              exponent_ = exponent_ - step;
              largestSafe_ =
                  select(exponent_ > lowestGain(dtype_), largestSafe_ * std::ldexp(1.0F, step),
                         F32(std::numeric_limits<float>::infinity()));
              rescale(std::ldexp(1.0F, -step));
            });
}

I32 gainFor(const Target& target, const TileKind& kind, const ScaleWords& scales) {
  if (scales.empty()) return kind.headroom();
  F32 largest = *largestMagnitude(target, scales);
  for (int mask = 1; mask < kLanes; mask *= 2) largest = max(largest, shuffleXor(largest, mask));
  return clamp(kind.headroom() - 1 - exponentOf(largest), lowestGain(kind.dtype),
               highestGain(kind));
}

}  // namespace kvx::ir

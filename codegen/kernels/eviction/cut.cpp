#include "codegen/kernels/eviction/cut.h"

namespace kvx::ir {
namespace {

constexpr int kLowest = std::numeric_limits<int>::min();

}  // namespace

I32 keyOf(F32 number) {
  const I32 magnitude = bitsOf(abs(number));
  return select(isNan(number), I32(kLowest + 1),
                select(bitsOf(number) < 0, 0 - magnitude, magnitude));
}

Bool isWithin(const Words& keys, const Words& cut) {
  Bool within = true;
  for (const auto [key, limit] : llvm::reverse(llvm::zip_equal(keys, cut))) {
    within = (key < limit) | ((key == limit) & within);
  }
  return within;
}

// Bisects one sort key after another, until the count is right.
Words findCut(int keys, I32 wanted, llvm::function_ref<I32(const Words&)> countWithin) {
  Words cut(keys, I32(kNoCandidate));
  Var<Bool> found = wanted <= 0;
  for (int key = 0; key < keys; ++key) {
    Var<I32> low = kLowest;
    Var<I32> high = key == 0 ? select(found, I32(kLowest), I32(kNoCandidate - 1)) : cut[key];
    loopWhile([&] { return !found & (low < high); },
              [&] {
                cut[key] = low + ((high - low) >> 1);
                const I32 count = countWithin(cut);
                found = count == wanted;
                high = select(count >= wanted, cut[key], high);
                low = select(count >= wanted, low, cut[key] + 1);
              });
    cut[key] = high;
  }
  return cut;
}

}  // namespace kvx::ir

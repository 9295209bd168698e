// What the tests of repeats, isolation and the soak share.
#pragma once

#include <algorithm>
#include <span>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {

// Between them these have every kind of kernel. The smoke tests compile the same ones.
inline std::vector<Named<Spec>> oneOfEachKind() {
  return {{"kivi", shortKivi()},
          {"q4_0", preset("q4_0")},
          {"f16", preset("f16")},
          {"h2o", smallEvicting("h2o")},
          {"adakv", smallEvicting("adakv")},
          {"kvcachex", smallEvicting("kvcachex")}};
}

// Tells 0 from -0, and takes a NaN to be itself.
inline bool sameBits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(std::as_bytes(a), std::as_bytes(b));
}

inline bool sameBits(const Output& a, const Output& b) {
  return sameBits(a.out, b.out) && sameBits(a.lse, b.lse);
}

}  // namespace kvx::conformance

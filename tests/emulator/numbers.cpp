// The prelude's wrappers for 16-bit floats and tensor cores.
#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <format>

#include "tests/emulator/grid.h"
#include "tests/emulator/shared_memory.h"

namespace kvx::emulator {
namespace {

constexpr u32 kHalfNan = 0x7fff;

struct F16 {
  static constexpr float kSmallestNormal = 0x1p-14F;
  static float widen(u32 bits) { return _cvtsh_ss(bits & 0xffff); }
  static u32 narrow(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
  static __m256 widen(__m128i eight) { return _mm256_cvtph_ps(eight); }
};

struct BF16 {
  static constexpr float kSmallestNormal = FLT_MIN;
  static float widen(u32 bits) { return std::bit_cast<float>(bits << 16); }
  static u32 narrow(float x) {
    const u32 bits = std::bit_cast<u32>(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static __m256 widen(__m128i eight) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
  }
};

template <class Half>
u32 pack(float low, float high) {
  const auto narrow = [](float x) { return std::isnan(x) ? kHalfNan : Half::narrow(x); };
  return narrow(low) | narrow(high) << 16;
}

// A float has over twice a half's digits, so rounding through it is the same as rounding once.
template <class Half>
u32 pairAdd(u32 a, u32 b) {
  return pack<Half>(Half::widen(a) + Half::widen(b), Half::widen(a >> 16) + Half::widen(b >> 16));
}

// The sum is exact in a double. Rounding it to odd in a float leaves the last rounding the only
// one.
float fusedForHalf(u32 a, u32 b, u32 c) {
  const double exact = double{F16::widen(a)} * F16::widen(b) + F16::widen(c);
  const auto near = static_cast<float>(exact);
  if (!std::isfinite(near) || near == exact || std::bit_cast<u32>(near) % 2 == 1) return near;
  return std::nextafter(near, exact > near ? INFINITY : -INFINITY);
}

template <class Half>
u32 pairMax(u32 a, u32 b) {
  const auto larger = [](u32 x, u32 y) {
    return std::fmax(std::abs(Half::widen(x)), std::abs(Half::widen(y)));
  };
  return pack<Half>(larger(a, b), larger(a >> 16, b >> 16)) | ((a ^ b) & 0x80008000);
}

template <class Half>
u32 pairProduct(u32 a, u32 b, bool error) {
  const float low = Half::widen(a) * Half::widen(b);
  const float high = Half::widen(a >> 16) * Half::widen(b >> 16);
  const u32 rounded = pack<Half>(low, high);
  return error ? pack<Half>(low - Half::widen(rounded), high - Half::widen(rounded >> 16))
               : rounded;
}

// Eight numbers, and the power of two that each one's exponent field stands for: that of the
// smallest normal number for a subnormal one, and zero for zero.
struct Operands {
  __m256 values, powers;

  Operands() = default;
  Operands(__m256 numbers, float smallestNormal) : values(numbers) {
    const __m256 field = _mm256_and_ps(numbers, _mm256_set1_ps(INFINITY));
    powers = _mm256_and_ps(_mm256_max_ps(field, _mm256_set1_ps(smallestNormal)),
                           _mm256_cmp_ps(numbers, _mm256_setzero_ps(), _CMP_NEQ_UQ));
  }
};

// (first + second) * unit, rounded toward zero.
__m128 truncatedSum(__m128i first, __m128i second, __m128 unit) {
  const __m256d sum =
      (_mm256_cvtepi32_pd(first) + _mm256_cvtepi32_pd(second)) * _mm256_cvtps_pd(unit);
  const __m256i floatDigits = _mm256_set1_epi64x(-(1LL << (DBL_MANT_DIG - FLT_MANT_DIG)));
  return _mm256_cvtpd_ps(_mm256_and_pd(sum, _mm256_castsi256_pd(floatDigits)));
}

// One row of the result. The 16 exact products and the addend are aligned to the largest exponent
// among them and cut off two bits below a float's last; their exact sum is then cut to a float.
__m256 dotRow(const Operands (&a)[2], const Operands (&b)[16], __m256 addend) {
  constexpr float kLastKept = 0x1p-25F;
  constexpr float kLeastPower = 0x1p-100F;  // keeps `unit` normal
  __m256 largest = _mm256_max_ps(Operands(addend, FLT_MIN).powers, _mm256_set1_ps(kLeastPower));
  __m256 products[16];
  __m256 plain = addend;
  for (int k = 0; k < 16; ++k) {
    products[k] = a[k / 8].values[k % 8] * b[k].values;
    largest = _mm256_max_ps(largest, a[k / 8].powers[k % 8] * b[k].powers);
    plain += products[k];
  }
  const __m256 unit = largest * kLastKept;
  const __m256 perUnit = 1.0F / unit;
  __m256i sums[2] = {_mm256_cvttps_epi32(addend * perUnit), {}};  // one could overflow
  for (int k = 0; k < 16; ++k) {
    sums[k % 2] = _mm256_add_epi32(sums[k % 2], _mm256_cvttps_epi32(products[k] * perUnit));
  }
  const __m256 sum = _mm256_set_m128(
      truncatedSum(_mm256_extracti128_si256(sums[0], 1), _mm256_extracti128_si256(sums[1], 1),
                   _mm256_extractf128_ps(unit, 1)),
      truncatedSum(_mm256_castsi256_si128(sums[0]), _mm256_castsi256_si128(sums[1]),
                   _mm256_castps256_ps128(unit)));
  const __m256 notFinite = _mm256_cmp_ps(plain * 0.0F, plain * 0.0F, _CMP_UNORD_Q);
  return _mm256_blendv_ps(sum, plain, notFinite);
}

// The fragments of mma.m16n8k16, as the PTX manual lays them out.
template <class Half>
void multiplyAll(Exchange& warp) {
  u32 a[16][8];  // pairs
  std::uint16_t b[16][8];
  float c[16][8];
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 g = lane / 4, t = lane % 4;
    a[g][t] = warp.a[lane].x;
    a[g + 8][t] = warp.a[lane].y;
    a[g][t + 4] = warp.a[lane].z;
    a[g + 8][t + 4] = warp.a[lane].w;
    const u32 k = 2 * t;
    b[k][g] = warp.b[lane].x;
    b[k + 1][g] = warp.b[lane].x >> 16;
    b[k + 8][g] = warp.b[lane].y;
    b[k + 9][g] = warp.b[lane].y >> 16;
    c[g][k] = warp.c[lane].x;
    c[g][k + 1] = warp.c[lane].y;
    c[g + 8][k] = warp.c[lane].z;
    c[g + 8][k + 1] = warp.c[lane].w;
  }
  const auto operands = [](const void* eight) {
    return Operands(Half::widen(_mm_loadu_si128(static_cast<const __m128i*>(eight))),
                    Half::kSmallestNormal);
  };
  Operands rowsOfB[16];
  std::ranges::transform(b, rowsOfB, operands);
  for (int row = 0; row < 16; ++row) {
    const Operands rowOfA[2] = {operands(&a[row][0]), operands(&a[row][4])};
    _mm256_storeu_ps(c[row], dotRow(rowOfA, rowsOfB, _mm256_loadu_ps(c[row])));
  }
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 g = lane / 4, k = lane % 4 * 2;
    warp.sums[lane] = {c[g][k], c[g][k + 1], c[g + 8][k], c[g + 8][k + 1]};
  }
}

template <class Half>
f32x4 mma(const void* site, u32x4 a, u32x2 b, f32x4 c) {
  const u32 lane = thread_id() % kLanes;
  Exchange& warp = exchange();
  warp.a[lane] = a;
  warp.b[lane] = b;
  warp.c[lane] = c;
  meetWarp("mma", site, multiplyAll<Half>);
  return warp.sums[lane];
}

// Each warp multiplies by itself, since its warpgroup's others only read the same B.
template <class Half>
void warpgroupMma(const void* site, float* sums, const u32* a, u32 b, WarpgroupShape shape) {
  constexpr u32 kThreads = kWarpgroupWarps * kLanes, kMostColumns = 256;
  if (capability() != 90) fault(std::format("sm_{} has no warpgroup_mma", capability()));
  if (blockThreads() % kThreads != 0) fault("warpgroup_mma in a block of no whole warpgroups");
  if (shape.columns > kMostColumns || b % 16 != 0) {
    fault(std::format("a warpgroup_mma of {} columns at {}", shape.columns, b));
  }
  const u32 lane = thread_id() % kLanes;
  for (u32 column = 0; column < shape.columns; column += 8, sums += 4) {
    f32x4 sum = shape.adds ? f32x4{sums[0], sums[1], sums[2], sums[3]} : f32x4{};
    const auto pair = [&](u32 row) {
      return shared::readAsynchronously(b + (row * shape.stride + column) * 16 + lane * 4);
    };
    for (u32 step = 0; step < shape.steps; ++step) {
      const u32* mine = a + std::size_t{4} * step;
      sum = mma<Half>(site, {mine[0], mine[1], mine[2], mine[3]},
                      {pair(2 * step), pair(2 * step + 1)}, sum);
    }
    std::ranges::copy(std::bit_cast<std::array<float, 4>>(sum), sums);
  }
}

}  // namespace

float exp2_fast(float x) { return x < FLT_MIN_EXP - 1 ? 0 : std::exp2(x); }
float log2_fast(float x) { return std::log2(x); }

float unpack_f16(u32 pair) { return F16::widen(pair); }
float unpack_bf16(u32 pair) { return BF16::widen(pair); }
u32 pack_f16(float low, float high) { return pack<F16>(low, high); }
u32 pack_bf16(float low, float high) { return pack<BF16>(low, high); }
u32 permute_two(u32 low, u32 high, u32 selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

u32 permute(u32 word, u32 selector) { return permute_two(word, 0, selector); }

u32 dot_bytes(u32 a, u32 b, u32 addend) {
  for (int bit = 0; bit < 32; bit += 8) addend += (a >> bit & 0xff) * (b >> bit & 0xff);
  return addend;
}

u32 widen_e4m3(u32 word) {
  const auto widen = [](u32 byte) {
    const float magnitude = (byte & 0x7f) == 0x7f ? NAN : F16::widen((byte & 0x7f) << 7) * 256;
    return (byte & 0x80) != 0 ? -magnitude : magnitude;
  };
  return pack<F16>(widen(word), widen(word >> 8));
}
u32 pair_add(u32 a, u32 b) { return pairAdd<F16>(a, b); }
u32 pair_fma(u32 a, u32 b, u32 c) {
  return pack<F16>(fusedForHalf(a, b, c), fusedForHalf(a >> 16, b >> 16, c >> 16));
}
u32 pair_max_f16(u32 a, u32 b) { return pairMax<F16>(a, b); }
u32 pair_max_bf16(u32 a, u32 b) { return pairMax<BF16>(a, b); }
u32 pair_product_f16(u32 a, u32 b, bool error) { return pairProduct<F16>(a, b, error); }
u32 pair_product_bf16(u32 a, u32 b, bool error) { return pairProduct<BF16>(a, b, error); }
f32x4 mma_f16(u32x4 a, u32x2 b, f32x4 c) { return mma<F16>(__builtin_return_address(0), a, b, c); }
f32x4 mma_bf16(u32x4 a, u32x2 b, f32x4 c) {
  return mma<BF16>(__builtin_return_address(0), a, b, c);
}
void warpgroup_mma_f16(float* sums, const u32* a, u32 b, WarpgroupShape shape) {
  warpgroupMma<F16>(__builtin_return_address(0), sums, a, b, shape);
}
void warpgroup_mma_bf16(float* sums, const u32* a, u32 b, WarpgroupShape shape) {
  warpgroupMma<BF16>(__builtin_return_address(0), sums, a, b, shape);
}

}  // namespace kvx::emulator

// The host's version of codegen/targets/cuda/kvx_prelude.cuh. The wrappers are only declared, and
// defined in the stand-in driver, so that a kernel compiles quickly and they are optimized even so.
#pragma once

#pragma GCC visibility push(default)
namespace kvx::emulator {

using u32 = unsigned;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
struct u32x2 {
  u32 x, y;
};
struct u32x4 {
  u32 x, y, z, w;
};
struct f32x4 {
  float x, y, z, w;
};

u32 thread_id();
u32 block_id();
u32 grid_dim();
void sync_block();
inline void sync_shared() { sync_block(); }
void sync_warp();
inline void sync_shared_in_warp() { sync_warp(); }
void fence();
bool any(bool condition);
bool any_of_block(bool condition);
bool any_of_first_warpgroup(bool condition);
u32 shuffle_idx(u32 value, u32 lane);
u32 shuffle_xor(u32 value, u32 mask);
u32 atomic_add(u64 at, u32 value);
u32 atomic_arrive(u64 at, u32 value);
u32 acquire(u64 at);
void discard(u64 at);

u32 load_half_plain(u64 at);
u32 load1_plain(u64 at);
u32x2 load2_plain(u64 at);
u32x4 load4_plain(u64 at);
void store_half(u64 at, u32 v);
void store1(u64 at, u32 v);
void store2(u64 at, u32x2 v);
void store4(u64 at, u32x4 v);

u32 load1_shared(u32 at);
u32x2 load2_shared(u32 at);
u32x4 load4_shared(u32 at);
void store1_shared(u32 at, u32 v);
void store2_shared(u32 at, u32x2 v);
void store4_shared(u32 at, u32x4 v);

float exp2_fast(float x);
float log2_fast(float x);
float unpack_f16(u32 pair);
float unpack_bf16(u32 pair);
u32 pack_f16(float low, float high);
u32 pack_bf16(float low, float high);
u32 widen_e4m3(u32 word);
u32 pair_add(u32 a, u32 b);
u32 pair_fma(u32 a, u32 b, u32 c);
inline u32 and_xor(u32 word, u32 mask, u32 bits) { return (word & mask) ^ bits; }
u32 pair_max_f16(u32 a, u32 b);
u32 pair_max_bf16(u32 a, u32 b);
u32 pair_product_f16(u32 a, u32 b, bool error);
u32 pair_product_bf16(u32 a, u32 b, bool error);
f32x4 mma_f16(u32x4 a, u32x2 b, f32x4 c);
f32x4 mma_bf16(u32x4 a, u32x2 b, f32x4 c);
u32 permute(u32 word, u32 selector);
u32 permute_two(u32 low, u32 high, u32 selector);
u32 dot_bytes(u32 a, u32 b, u32 addend);
u32 transpose(u32 pair);

struct WarpgroupShape {
  u32 columns, steps, stride;
  bool adds;
};
void change_registers(int by);
template <int kFrom, int kTo>
void set_registers() {
  static_assert(kTo % 8 == 0 && kTo >= 24 && kTo <= 256);
  change_registers(kTo - kFrom);
}
void store_matrices(u32 row, u32x4 matrices);
void warpgroup_mma_f16(float* sums, const u32* a, u32 b, WarpgroupShape shape);
void warpgroup_mma_bf16(float* sums, const u32* a, u32 b, WarpgroupShape shape);

void mbarrier_init(u32 mbarrier, u32 arrivals);
void mbarrier_arrive(u32 mbarrier);
void mbarrier_wait(u32 mbarrier, u32 parity);
void copy_async(u32 to, u64 from);
void copy_arrive(u32 mbarrier);
void copy_fence();
void copy_bulk(u32 to, u64 from, u32 bytes, u32 mbarrier);

// How the driver calls a kernel whose parameters it does not know.
struct Entry {
  void (*call)(const u64* arguments);  // each in the low bytes of its word
  u32 count;
  u32 sizes[64];
};

}  // namespace kvx::emulator
#pragma GCC visibility pop

#ifdef KVX_KERNEL_SOURCE
using namespace kvx::emulator;

#define KVX_KERNEL(threads, blocks) static void
#define KVX_FN static inline

#define KVX_WARPGROUP_MMA(name, type, columns, steps, stride, adds, ...) \
  KVX_FN void name(float* sums, const u32* a, u32 b) {                   \
    warpgroup_mma_##type(sums, a, b, {columns, steps, stride, adds});    \
  }

#define as_f32(...) __builtin_bit_cast(float, u32(__VA_ARGS__))
#define as_u32(...) __builtin_bit_cast(u32, float(__VA_ARGS__))

// There are no caches for these to differ in.
#define copy_bulk_once copy_bulk
#define load_half_coherent load_half_plain
#define load1_coherent load1_plain
#define load2_coherent load2_plain
#define load4_coherent load4_plain
#define load_half_streaming load_half_plain
#define load1_streaming load1_plain
#define load2_streaming load2_plain
#define load4_streaming load4_plain

// What NVRTC declares by itself.
extern "C" {
float fabsf(float), sqrtf(float), rintf(float), roundf(float), truncf(float), floorf(float),
    ceilf(float), expf(float), exp2f(float), logf(float), log2f(float), tanhf(float);
float fminf(float, float), fmaxf(float, float), copysignf(float, float), fmodf(float, float),
    powf(float, float), fmaf(float, float, float);
}
template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
#define __clz(x) __builtin_clzg(u32(x), 32)
#define __popc(x) __builtin_popcount(x)

template <class, unsigned... kIndices>
struct Indices {};

template <class... Parameters, unsigned... kIndices>
void callWith(void (*kernel)(Parameters...), const u64* arguments, Indices<unsigned, kIndices...>) {
  kernel(*reinterpret_cast<const Parameters*>(arguments + kIndices)...);
}

template <auto kKernel, class... Parameters>
constexpr Entry entryOf(void (*)(Parameters...)) {
  using All = __make_integer_seq<Indices, unsigned, sizeof...(Parameters)>;
  return {[](const u64* arguments) { callWith(kKernel, arguments, All{}); },
          sizeof...(Parameters),
          {sizeof(Parameters)...}};
}

// The driver adds this to the source.
#define KVX_EXPORT(kernel) extern "C" const Entry kvx_emulator_entry = entryOf<kernel>(kernel);
#endif

// What generated CUDA C++ is written over: a wrapper for each machine operation of lane IR. It
// needs no header, so that NVRTC needs no include path.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
struct u32x2 { u32 x, y; };
struct u32x4 { u32 x, y, z, w; };
struct f32x4 { float x, y, z, w; };

#define KVX_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
#define KVX_FN static __device__ __forceinline__

extern __shared__ __align__(128) unsigned char kvx_shared[];
KVX_FN u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(kvx_shared)) + offset; }

KVX_FN u32 thread_id() { return threadIdx.x; }
KVX_FN u32 block_id() { return blockIdx.x; }
KVX_FN u32 grid_dim() { return gridDim.x; }
KVX_FN void sync_block() { __syncthreads(); }
KVX_FN void sync_shared() { __syncthreads(); }
KVX_FN void sync_warp() { __syncwarp(); }
KVX_FN void sync_shared_in_warp() { __syncwarp(); }
KVX_FN void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
KVX_FN bool any(bool condition) { return __any_sync(~0u, condition); }
KVX_FN bool any_of_block(bool condition) { return __syncthreads_or(condition); }
KVX_FN bool any_of_first_warpgroup(bool condition) { u32 r = condition;
  asm volatile("{.reg .pred p; setp.ne.u32 p,%0,0; bar.red.or.pred p,1,128,p; selp.u32 %0,1,0,p;}" : "+r"(r) :: "memory");
  return r; }
KVX_FN u32 shuffle_idx(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
KVX_FN u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
KVX_FN u32 atomic_add(u64 at, u32 value) { return atomicAdd((u32*)__cvta_global_to_generic(at), value); }
KVX_FN u32 atomic_arrive(u64 at, u32 value) { u32 old; asm volatile("atom.acq_rel.gpu.global.add.u32 %0,[%1],%2;" : "=r"(old) : "l"(at), "r"(value) : "memory"); return old; }
KVX_FN void discard(u64 at) { asm volatile("discard.global.L2 [%0],128;" ::"l"(at) : "memory"); }
KVX_FN u32 acquire(u64 at) { u32 r; asm volatile("ld.acquire.gpu.global.u32 %0,[%1];" : "=r"(r) : "l"(at) : "memory"); return r; }


// load1_plain, load2_coherent, load4_streaming, load_half_plain, ...
#define KVX_LOADS(name, cache)                                                                     \
  KVX_FN u32 load_half_##name(u64 at) { u32 r;                                                     \
    asm volatile("ld.global" cache ".u16 %0,[%1];" : "=r"(r) : "l"(at)); return r; }               \
  KVX_FN u32 load1_##name(u64 at) { u32 r;                                                         \
    asm volatile("ld.global" cache ".u32 %0,[%1];" : "=r"(r) : "l"(at)); return r; }               \
  KVX_FN u32x2 load2_##name(u64 at) { u32x2 r;                                                     \
    asm volatile("ld.global" cache ".v2.u32 {%0,%1},[%2];" : "=r"(r.x), "=r"(r.y) : "l"(at));      \
    return r; }                                                                                    \
  KVX_FN u32x4 load4_##name(u64 at) { u32x4 r;                                                     \
    asm volatile("ld.global" cache ".v4.u32 {%0,%1,%2,%3},[%4];"                                   \
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(at)); return r; }
KVX_LOADS(plain, "")
KVX_LOADS(coherent, ".cg")
KVX_LOADS(streaming, ".cs")
KVX_FN void store_half(u64 at, u32 v) { asm volatile("st.global.u16 [%0],%1;" ::"l"(at), "r"(v)); }
KVX_FN void store1(u64 at, u32 v) { asm volatile("st.global.u32 [%0],%1;" ::"l"(at), "r"(v)); }
KVX_FN void store2(u64 at, u32x2 v) {
  asm volatile("st.global.v2.u32 [%0],{%1,%2};" ::"l"(at), "r"(v.x), "r"(v.y));
}
KVX_FN void store4(u64 at, u32x4 v) {
  asm volatile("st.global.v4.u32 [%0],{%1,%2,%3,%4};" ::"l"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// In PTX, where ptxas can make an offset's constant part an immediate.
KVX_FN u32 load1_shared(u32 at) { u32 r;
  asm volatile("ld.shared.u32 %0,[%1];" : "=r"(r) : "r"(shared_address(at))); return r; }
KVX_FN u32x2 load2_shared(u32 at) { u32x2 r;
  asm volatile("ld.shared.v2.u32 {%0,%1},[%2];" : "=r"(r.x), "=r"(r.y) : "r"(shared_address(at))); return r; }
KVX_FN u32x4 load4_shared(u32 at) { u32x4 r;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3},[%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(shared_address(at))); return r; }
KVX_FN void store1_shared(u32 at, u32 v) { asm volatile("st.shared.u32 [%0],%1;" ::"r"(shared_address(at)), "r"(v)); }
KVX_FN void store2_shared(u32 at, u32x2 v) {
  asm volatile("st.shared.v2.u32 [%0],{%1,%2};" ::"r"(shared_address(at)), "r"(v.x), "r"(v.y));
}
KVX_FN void store4_shared(u32 at, u32x4 v) {
  asm volatile("st.shared.v4.u32 [%0],{%1,%2,%3,%4};" ::"r"(shared_address(at)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// Plain + - * / on floats are exactly rounded and never fused: kvx compiles with --fmad=false.
KVX_FN float as_f32(u32 bits) { return __uint_as_float(bits); }
KVX_FN u32 as_u32(float x) { return __float_as_uint(x); }
KVX_FN float exp2_fast(float x) { asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x)); return x; }
KVX_FN float log2_fast(float x) { asm("lg2.approx.f32 %0,%0;" : "+f"(x)); return x; }
KVX_FN float unpack_bf16(u32 pair) { return as_f32(pair << 16); }
KVX_FN float unpack_f16(u32 pair) { float r;
  asm("{.reg .b16 l,h; mov.b32 {l,h},%1; cvt.f32.f16 %0,l;}" : "=f"(r) : "r"(pair)); return r; }

#if __CUDA_ARCH__ >= 860
#define KVX_LARGER(type) "max.xorsign.abs." #type "x2 %0,%1,%2;"
#else
#define KVX_LARGER(type) "{.reg .b32 x,y; abs." #type "x2 x,%1; abs." #type "x2 y,%2; max." #type "x2 %0,x,y;}"
#endif

// pack_f16, mma_bf16, ... Before sm_90, bf16 has only the fused multiply-add. ptxas turns
// the product's branch into a predicate, where it would turn a predicate into a further move.
#define KVX_PAIRS(type)                                                                            \
  KVX_FN u32 pack_##type(float low, float high) { u32 r;                                           \
    asm("cvt.rn." #type "x2.f32 %0,%1,%2;" : "=r"(r) : "f"(high), "f"(low)); return r; }           \
  KVX_FN u32 pair_max_##type(u32 a, u32 b) { u32 r;                                                \
    asm(KVX_LARGER(type) : "=r"(r) : "r"(a), "r"(b)); return r; }                                  \
  KVX_FN u32 pair_product_##type(u32 a, u32 b, bool error) { u32 r;                                \
    asm("{.reg .pred p; .reg .b32 n; setp.eq.u32 p,%3,0; mov.b32 n,0x80008000;"                    \
        "fma.rn." #type "x2 %0,%1,%2,n; @p bra L;"                                                 \
        "neg." #type "x2 n,%0; fma.rn." #type "x2 %0,%1,%2,n; L:}"                                 \
        : "=&r"(r) : "r"(a), "r"(b), "r"(u32(error))); return r; }                                 \
  KVX_FN f32x4 mma_##type(u32x4 a, u32x2 b, f32x4 c) {                                             \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                           \
        "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"                                       \
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                               \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y)); return c; }
KVX_PAIRS(f16)
KVX_PAIRS(bf16)
KVX_FN u32 widen_e4m3(u32 word) {
  asm("{.reg .b16 l,h; mov.b32 {l,h},%0; cvt.rn.f16x2.e4m3x2 %0,l;}" : "+r"(word)); return word;
}
KVX_FN u32 pair_add(u32 a, u32 b) { asm("add.rn.f16x2 %0,%0,%1;" : "+r"(a) : "r"(b)); return a; }
KVX_FN u32 pair_fma(u32 a, u32 b, u32 c) { asm("fma.rn.f16x2 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
KVX_FN u32 and_xor(u32 a, u32 mask, u32 bits) { asm("lop3.b32 %0,%0,%1,%2,0x6a;" : "+r"(a) : "r"(mask), "r"(bits)); return a; }
KVX_FN u32 permute(u32 word, u32 selector) {
  asm("prmt.b32 %0,%0,0,%1;" : "+r"(word) : "r"(selector)); return word;
}
KVX_FN u32 permute_two(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0,%0,%1,%2;" : "+r"(low) : "r"(high), "r"(selector)); return low;
}
KVX_FN u32 dot_bytes(u32 a, u32 b, u32 c) { asm("dp4a.u32.u32 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
KVX_FN u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0,%0;" : "+r"(pair)); return pair;
}

template <u32 kFrom, u32 kTo> KVX_FN void set_registers() {
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
}
KVX_FN void store_matrices(u32 row, u32x4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0],{%1,%2,%3,%4};"
               ::"r"(shared_address(row)), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w));
}
// wgmma's operands differ with its shape, so a kernel's source defines a wrapper for each shape. A
// descriptor gives the start, the stride and the distance between 8 columns, in units of 16 bytes.
KVX_FN u64 descriptor(u32 b, u32 stride, u32 step) {
  return u64(8) << 32 | (shared_address(b) / 16 + (stride << 16) + 2 * stride * step);
}
#define KVX_WARPGROUP_MMA(name, type, columns, steps, stride, adds, ...)                           \
  KVX_FN void name(float* d, const u32* a, u32 b) { asm volatile(__VA_ARGS__ : "memory"); }

KVX_FN void mbarrier_init(u32 mbarrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0],%1;" ::"r"(shared_address(mbarrier)), "r"(arrivals) : "memory");
}
KVX_FN void mbarrier_arrive(u32 mbarrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state,[%0];}" ::"r"(shared_address(mbarrier)) : "memory");
}
#if __CUDA_ARCH__ >= 900
#define KVX_WAIT "try_wait"
#else
#define KVX_WAIT "test_wait"
#endif
KVX_FN void mbarrier_wait(u32 mbarrier, u32 parity) {
  asm volatile("{.reg .pred p; L: mbarrier." KVX_WAIT ".parity.shared.b64 p,[%0],%1; @!p bra L;}"
               ::"r"(shared_address(mbarrier)), "r"(parity) : "memory");
}
KVX_FN void copy_async(u32 to, u64 from) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
KVX_FN void copy_arrive(u32 mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}
KVX_FN void copy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
KVX_FN void copy_bulk(u32 to, u64 from, u32 bytes, u32 mbarrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%3],%2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(mbarrier)) : "memory");
}
KVX_FN void copy_bulk_once(u32 to, u64 from, u32 bytes, u32 mbarrier) {
  asm volatile("{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"
               "mbarrier.arrive.expect_tx.shared::cta.b64 _,[%3],%2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0],[%1],%2,[%3],first;}"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(mbarrier)) : "memory");
}

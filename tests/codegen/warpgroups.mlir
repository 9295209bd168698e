// RUN: kvx-opt %s | kvx-opt | FileCheck %s --check-prefix=IR
// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s --check-prefix=CUDA
// RUN: kvx-gen --ir %s --emit ptx --target sm_90 | FileCheck %s --check-prefix=PTX

// IR: lane.warpgroup_mma f16[{{.*}}], {{.*}} stride 16, [] : f32, f32, f32, f32

// One wrapper serves both products that add to sums.
// CUDA: KVX_WARPGROUP_MMA(warpgroup_mma_f16_16x8_of16, f16, 8, 1, 16, true,
// CUDA-NOT: KVX_WARPGROUP_MMA(warpgroup_mma
// CUDA: KVX_WARPGROUP_MMA(warpgroup_mul_f16_16x8_of16, f16, 8, 1, 16, false,
// CUDA: store_matrices(

// PTX: .target sm_90a
// PTX: stmatrix
// PTX-COUNT-3: wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16

gpu.module @kernels {
  gpu.func @warpgroups(%to: i64, %pair: i32) kernel
      attributes {lane.threads = 128, lane.shared_bytes = 512} {
    %c0 = arith.constant 0 : i32
    %matrices = vector.broadcast %pair : i32 to vector<4xi32>
    lane.store_matrices %c0, %matrices : vector<4xi32>
    lane.copy_fence
    gpu.barrier
    %once:4 = lane.warpgroup_mma f16 [%pair, %pair, %pair, %pair], %c0 stride 16, []
        : f32, f32, f32, f32
    %twice:4 = lane.warpgroup_mma f16 [%pair, %pair, %pair, %pair], %c0 stride 16,
        [%once#0, %once#1, %once#2, %once#3] : f32, f32, f32, f32
    %thrice:4 = lane.warpgroup_mma f16 [%pair, %pair, %pair, %pair], %c0 stride 16,
        [%twice#0, %twice#1, %twice#2, %twice#3] : f32, f32, f32, f32
    %bits = arith.bitcast %thrice#3 : f32 to i32
    lane.store %to, %bits : i64, i32
    gpu.return
  }
}

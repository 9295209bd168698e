// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s --check-prefix=CUDA
// RUN: kvx-gen --ir %s --emit ptx --target sm_90 | FileCheck %s --check-prefix=PTX
// RUN: not kvx-gen --ir %s --emit spirv 2>&1 | FileCheck %s --check-prefix=SPIRV

// CUDA: KVX_KERNEL(32, 2) tensor_cores(
// CUDA: mbarrier_init(0u, 1u);
// CUDA: copy_bulk(16u, a0, 16u, 0u);
// CUDA: shuffle_xor(
// CUDA: pair_product_bf16(
// CUDA: mma_f16({{.*}}, f32x4{0.0f, 0.5f, -0.0f, 1e+20f});

// PTX: cp.async.bulk
// PTX: movmatrix
// PTX: mma.sync

// SPIRV: tensor_cores.mlir:{{[0-9]+}}:5: {{.*}} 'lane.mbarrier_init' (for Vulkan)

gpu.module @kernels {
  gpu.func @tensor_cores(%page: i64) kernel
      attributes {lane.threads = 32, lane.shared_bytes = 32, lane.blocks_per_unit = 2} {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %c16 = arith.constant 16 : i32
    %c32 = arith.constant 32 : i32
    %start = arith.constant dense<[0.0, 0.5, -0.0, 1.0e20]> : vector<4xf32>
    lane.mbarrier_init %c0, %c1
    lane.copy_fence
    lane.sync_warp
    lane.copy_bulk %c16, %page, %c16, %c0
    lane.mbarrier_wait %c0, %c0
    %a = lane.load plain %c16 : i32 -> vector<4xi32>
    %word = vector.extract %a[3] : i32 from vector<4xi32>
    %other, %valid = gpu.shuffle xor %word, %c1, %c32 : i32
    %isZero = arith.cmpi eq, %other, %c0 : i32
    %any = lane.any %isZero
    %product = lane.pair_product bf16 %word, %other, %any
    %turned = lane.transpose %product
    %b = vector.broadcast %turned : i32 to vector<2xi32>
    %sums = lane.mma f16 %a, %b, %start : vector<4xi32>, vector<2xi32>, vector<4xf32>
    %sum = vector.extract %sums[2] : f32 from vector<4xf32>
    %power = lane.exp2 %sum
    %bits = arith.bitcast %power : f32 to i32
    lane.store %page, %bits : i64, i32
    gpu.return
  }
}

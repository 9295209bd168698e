// What each thread computes of one float. execution_test.cpp also runs this kernel.
// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s --check-prefix=CUDA
// RUN: kvx-gen --ir %s --emit ptx | FileCheck %s --check-prefix=PTX
// RUN: kvx-gen --ir %s --emit spirv | FileCheck %s --check-prefix=SPIRV

// CUDA: KVX_KERNEL(64, 1) arithmetic(u64 a0, float a1, u64 a2) {
// CUDA: pack_f16(
// CUDA: unpack_bf16(
// CUDA: roundf(
// CUDA: as_f32(0xff800000u)

// A product and a sum stay apart.
// PTX: .entry arithmetic
// PTX-NOT: fma.
// PTX: mul.rn.f32
// PTX-NEXT: add.rn.f32

// SPIRV: OpMemoryModel PhysicalStorageBuffer64 GLSL450
// SPIRV: OpExecutionMode %arithmetic LocalSize 64 1 1
// SPIRV: OpExecutionMode %arithmetic SignedZeroInfNanPreserve 32
// SPIRV: OpMemberDecorate [[ARGUMENTS:%.*]] 1 Offset 8
// SPIRV: OpMemberDecorate [[ARGUMENTS]] 2 Offset 16
// SPIRV: NoContraction
// SPIRV-NOT: Half2x16
// SPIRV: NMin
// SPIRV: NMax

gpu.module @kernels {
  gpu.func @arithmetic(%in: i64, %factor: f32, %out: i64) kernel attributes {lane.threads = 64} {
    %c4 = arith.constant 4 : i64
    %c16 = arith.constant 16 : i64
    %c48 = arith.constant 48 : i64
    %c64 = arith.constant 64 : i64
    %minusOne = arith.constant -1.0 : f32
    %lowest = arith.constant 0xFF800000 : f32
    %minusSeven = arith.constant -7 : i32
    %thread = gpu.thread_id x
    %block = gpu.block_id x
    %thread64 = arith.index_castui %thread : index to i64
    %block64 = arith.index_cast %block : index to i64
    %first = arith.muli %block64, %c64 : i64
    %index = arith.addi %first, %thread64 : i64
    %inOffset = arith.muli %index, %c4 : i64
    %from = arith.addi %in, %inOffset : i64
    %bits = lane.load plain %from : i64 -> i32
    %x = arith.bitcast %bits : i32 to f32

    %f16 = lane.pack f16 %x, %factor
    %bf16 = lane.pack bf16 %factor, %x
    %fromF16 = lane.unpack f16 %bits
    %fromBf16 = lane.unpack bf16 %bits
    %round = math.round %x : f32
    %even = math.roundeven %x : f32
    %trunc = math.trunc %x : f32
    %product = arith.mulf %x, %factor : f32
    %sum = arith.addf %product, %minusOne : f32
    %min = arith.minnumf %x, %factor : f32
    %max = arith.maxnumf %lowest, %x : f32
    %remainder = arith.remsi %bits, %minusSeven : i32
    %quotient = arith.floordivsi %bits, %minusSeven : i32

    %w2 = arith.bitcast %fromF16 : f32 to i32
    %w3 = arith.bitcast %fromBf16 : f32 to i32
    %w4 = arith.bitcast %round : f32 to i32
    %w5 = arith.bitcast %even : f32 to i32
    %w6 = arith.bitcast %trunc : f32 to i32
    %w7 = arith.bitcast %sum : f32 to i32
    %w8 = arith.bitcast %min : f32 to i32
    %w9 = arith.bitcast %max : f32 to i32
    %row0 = vector.from_elements %f16, %bf16, %w2, %w3 : vector<4xi32>
    %row1 = vector.from_elements %w4, %w5, %w6, %w7 : vector<4xi32>
    %row2 = vector.from_elements %w8, %w9, %remainder, %quotient : vector<4xi32>
    %outOffset = arith.muli %index, %c48 : i64
    %to0 = arith.addi %out, %outOffset : i64
    %to1 = arith.addi %to0, %c16 : i64
    %to2 = arith.addi %to1, %c16 : i64
    lane.store %to0, %row0 : i64, vector<4xi32>
    lane.store %to1, %row1 : i64, vector<4xi32>
    lane.store %to2, %row2 : i64, vector<4xi32>
    gpu.return
  }
}

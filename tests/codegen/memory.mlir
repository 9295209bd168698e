// Each block publishes a number, and the last to arrive adds them all up, through shared memory.
// execution_test.cpp also runs this kernel.
// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s --check-prefix=CUDA
// RUN: kvx-gen --ir %s --emit spirv | FileCheck %s --check-prefix=SPIRV

// CUDA: Launch with 16 bytes
// CUDA: store_half(
// CUDA-NEXT: atomic_arrive(a1, 1u);
// CUDA: store2_shared(8u,
// CUDA: sync_block();
// CUDA-NEXT: load2_shared(8u);
// CUDA: fence();
// CUDA: load_half_coherent(
// CUDA: atomic_add(a2,

// SPIRV-NOT: DescriptorSet
// SPIRV: OpMemberDecorate {{.*}} 0 Coherent
// SPIRV: %shared = OpVariable %_ptr_Workgroup__arr_uint_uint_4 Workgroup
// SPIRV: OpStore {{.*}} Aligned 2
// The device's scope is 1 and a block's 2; 72 orders device memory, and 328 shared memory too.
// SPIRV: OpAtomicIAdd %uint {{.*}} %uint_1 %uint_72 %uint_1
// SPIRV: OpControlBarrier %uint_2 %uint_2 %uint_328
// SPIRV: OpMemoryBarrier %uint_1 %uint_72
// SPIRV: OpLoad %ushort {{.*}} Volatile|Aligned 2
// SPIRV: OpAtomicIAdd %uint {{.*}} %uint_1 %uint_0

gpu.module @kernels {
  gpu.func @memory(%halves: i64, %counter: i64, %out: i64) kernel
      attributes {lane.threads = 64, lane.shared_bytes = 16} {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %c8 = arith.constant 8 : i32
    %high = arith.constant 0x18000 : i32
    %ones = arith.constant dense<1> : vector<2xi32>
    %threadIndex = gpu.thread_id x
    %blockIndex = gpu.block_id x
    %gridIndex = gpu.grid_dim x
    %thread = arith.index_castui %threadIndex : index to i32
    %block = arith.index_castui %blockIndex : index to i32
    %grid = arith.index_castui %gridIndex : index to i32
    %leads = arith.cmpi eq, %thread, %c0 : i32
    scf.if %leads {
      %offset = arith.shli %block, %c1 : i32
      %offset64 = arith.extsi %offset : i32 to i64
      %to = arith.addi %halves, %offset64 : i64
      %number = arith.ori %block, %high : i32
      lane.store half %to, %number : i64, i32
      %earlier = lane.atomic arrive %counter, %c1
      %pair = vector.insert %earlier, %ones[1] : i32 into vector<2xi32>
      lane.store %c8, %pair : i32, vector<2xi32>
    }
    gpu.barrier
    %pair = lane.load plain %c8 : i32 -> vector<2xi32>
    %one = vector.extract %pair[0] : i32 from vector<2xi32>
    %earlier = vector.extract %pair[1] : i32 from vector<2xi32>
    %arrived = arith.addi %earlier, %one : i32
    %isLast = arith.cmpi eq, %arrived, %grid : i32
    scf.if %isLast {
      lane.fence
      %total = scf.for %i = %c0 to %grid step %c1 iter_args(%sum = %thread) -> i32 : i32 {
        %offset = arith.shli %i, %c1 : i32
        %offset64 = arith.extui %offset : i32 to i64
        %from = arith.addi %halves, %offset64 : i64
        %number = lane.load coherent half %from : i64 -> i32
        %next = arith.addi %sum, %number : i32
        scf.yield %next : i32
      }
      %old = lane.atomic add %out, %total
    }
    gpu.return
  }
}

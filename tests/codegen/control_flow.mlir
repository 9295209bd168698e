// Thread t loops t - 2 times, which may be none. execution_test.cpp also runs this kernel.
// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s --check-prefix=CUDA
// RUN: kvx-gen --ir %s --emit spirv | FileCheck %s --check-prefix=SPIRV

// Two carried values that trade places are both read before either is written.
// CUDA:      u32 [[A:r[0-9]+]] = 1u;
// CUDA-NEXT: u32 [[B:r[0-9]+]] = 2u;
// CUDA:      #pragma unroll 1
// CUDA-NEXT: for (i32 [[I:n[0-9]+]] = 2; [[I]] < i32({{.*}}); [[I]] += 1) {
// CUDA:      #pragma unroll 3
// CUDA:      const u32 [[OLD_B:v[0-9]+]] = [[B]];
// CUDA-NEXT: const u32 [[OLD_A:v[0-9]+]] = [[A]];
// CUDA-NEXT: [[A]] = [[OLD_B]];
// CUDA-NEXT: [[B]] = [[OLD_A]];
// CUDA:      while (true) {
// CUDA:      break;

// SPIRV-NOT: OpVariable {{.*}} Function
// SPIRV: OpLoopMerge {{.*}} DontUnroll
// SPIRV: OpLoopMerge {{.*}} Unroll
// SPIRV: OpLoopMerge {{.*}} DontUnroll
// SPIRV: OpSelectionMerge

gpu.module @kernels {
  gpu.func @control_flow(%out: i64) kernel attributes {lane.threads = 64} {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %c2 = arith.constant 2 : i32
    %c3 = arith.constant 3 : i32
    %c16 = arith.constant 16 : i32
    %index = gpu.thread_id x
    %thread = arith.index_cast %index : index to i32
    %loop:3 = scf.for %i = %c2 to %thread step %c1
        iter_args(%a = %c1, %b = %c2, %sum = %c16) -> (i32, i32, i32) : i32 {
      %inner = scf.for %j = %c0 to %c3 step %c1 iter_args(%partial = %sum) -> i32 : i32 {
        %term = arith.muli %a, %j : i32
        %next = arith.addi %partial, %term : i32
        scf.yield %next : i32
      } {lane.unroll = 3}
      scf.yield %b, %a, %inner : i32, i32, i32
    }
    // The steps that Collatz's sequence takes from the thread's number.
    %steps, %last = scf.while (%n = %thread, %count = %c0) : (i32, i32) -> (i32, i32) {
      %more = arith.cmpi ugt, %n, %c1 : i32
      scf.condition(%more) %count, %n : i32, i32
    } do {
    ^bb0(%count: i32, %n: i32):
      %odd = arith.trunci %n : i32 to i1
      %next = scf.if %odd -> i32 {
        %triple = arith.muli %n, %c3 : i32
        %up = arith.addi %triple, %c1 : i32
        scf.yield %up : i32
      } else {
        %down = arith.shrui %n, %c1 : i32
        scf.yield %down : i32
      }
      %counted = arith.addi %count, %c1 : i32
      scf.yield %next, %counted : i32, i32
    }
    %row = vector.from_elements %loop#0, %loop#1, %loop#2, %steps : vector<4xi32>
    %offset = arith.muli %thread, %c16 : i32
    %offset64 = arith.extui %offset : i32 to i64
    %to = arith.addi %out, %offset64 : i64
    lane.store %to, %row : i64, vector<4xi32>
    gpu.return
  }
}

// Expressions written in place keep their meaning under C's precedence and conversions.
// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s
// RUN: kvx-gen --ir %s --emit ptx | FileCheck %s --check-prefix=PTX
// RUN: kvx-gen --ir %s --emit spirv | FileCheck %s --check-prefix=SPIRV

// PTX: .entry expressions
// SPIRV: OpEntryPoint GLCompute %expressions

gpu.module @kernels {
  gpu.func @expressions(%to: i64, %a: i32, %b: i32, %x: f32) kernel attributes {lane.threads = 1} {
    %minusTwo = arith.constant -2 : i32
    %negative = arith.constant -1.5 : f32
    %tiny = arith.constant 0x00000001 : f32

    // CHECK: store1(a0, a1 - (a2 - a1));
    %inner = arith.subi %b, %a : i32
    %outer = arith.subi %a, %inner : i32
    lane.store %to, %outer : i64, i32

    // CHECK: u32(i32(a1) / i32(0xfffffffeu))
    %half = arith.divsi %a, %minusTwo : i32
    lane.store %to, %half : i64, i32

    // CHECK: -(-1.5f)
    %positive = arith.negf %negative : f32
    %truncated = arith.fptosi %positive : f32 to i32
    lane.store %to, %truncated : i64, i32

    // CHECK: u32((-i32(!(a3 >= as_f32(0x1u)))))
    %belowOrNan = arith.cmpf ult, %x, %tiny : f32
    %mask = arith.extsi %belowOrNan : i1 to i32
    lane.store %to, %mask : i64, i32

    // An arm of a select is computed beforehand, so that no branch is needed.
    // CHECK: const u32 [[ARM:v[0-9]+]] = a1 % a2;
    // CHECK: (((u32(a2)) & 1u) != 0) ? [[ARM]] : a1
    %arm = arith.remui %a, %b : i32
    %odd = arith.trunci %b : i32 to i1
    %chosen = arith.select %odd, %arm, %a : i32
    lane.store %to, %chosen : i64, i32
    gpu.return
  }
}

// RUN: kvx-gen --ir %s --emit cuda | FileCheck %s

// A carried value that is read as signed is not taken for the loop's counter.
// CHECK: u32 [[CARRIED:r[0-9]+]] = a0;
// CHECK: for (i32 [[COUNTER:n[0-9]+]] =
// CHECK: i32([[CARRIED]]) < [[COUNTER]]
gpu.module @m {
  gpu.func @k(%start: i32, %end: i32, %out: i64) kernel attributes {lane.threads = 1} {
    %one = arith.constant 1 : i32
    %last = scf.for %i = %one to %end step %one iter_args(%carried = %start) -> i32 : i32 {
      %below = arith.cmpi slt, %carried, %i : i32
      %next = arith.select %below, %end, %carried : i32
      scf.yield %next : i32
    }
    lane.store %out, %last : i64, i32
    gpu.return
  }
}

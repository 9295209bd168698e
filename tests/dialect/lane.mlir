// RUN: kvx-opt %s | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --cse --canonicalize | FileCheck %s --check-prefix CLEAN

// CHECK-LABEL: gpu.func @kernel
// CHECK: lane.load streaming %{{.*}} : i64 -> vector<4xi32>
// CHECK: lane.mma f16
// CHECK-COUNT-3: lane.unpack bf16
// CHECK: lane.store half
// CHECK: lane.atomic add

// Pure ops are merged or dropped; what writes memory stays, though its result is unused.
// CLEAN-LABEL: gpu.func @kernel
// CLEAN-NEXT: %[[LOW:.*]] = lane.unpack bf16
// CLEAN-NEXT: lane.pack f16 %[[LOW]], %[[LOW]]
// CLEAN-NEXT: lane.store half
// CLEAN-NEXT: lane.atomic add
// CLEAN-NEXT: gpu.return
gpu.module @kernels {
  gpu.func @kernel(%address: i64, %pair: i32) kernel {
    %a = lane.load streaming %address : i64 -> vector<4xi32>
    %b = vector.from_elements %pair, %pair : vector<2xi32>
    %c = arith.constant dense<0.0> : vector<4xf32>
    %d = lane.mma f16 %a, %b, %c : vector<4xi32>, vector<2xi32>, vector<4xf32>
    %low = lane.unpack bf16 %pair
    %again = lane.unpack bf16 %pair
    %unused = lane.unpack bf16 %pair
    %packed = lane.pack f16 %low, %again
    lane.store half %address, %packed : i64, i32
    %old = lane.atomic add %address, %pair
    gpu.return
  }
}

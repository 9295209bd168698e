// RUN: kvx-opt %s | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --mlir-print-op-generic | kvx-opt | FileCheck %s

// CHECK: kvx.version 1
kvx.version 1

// CHECK: kvx.format @ternary levels table [-1, 1.0e-07, 0.1] bits 2 to 4 {
kvx.format @ternary levels table [-1, 1.0e-7, 0.1] bits 2 to 4 {
  // CHECK-NEXT: kvx.parameters (%min, %max, %peak, %top) -> (bf16, dtype) {
  // CHECK-NEXT: %[[SCALE:.*]] = kvx.round %peak to bf16
  // CHECK-NEXT: kvx.yield %[[SCALE]], %min
  kvx.parameters (%a, %b, %c, %d) -> (bf16, dtype) {
    %scale = kvx.round %c to bf16
    kvx.yield %scale, %a
  }
  // CHECK: kvx.encode (%x, %scale, %offset, %top) {
  // CHECK-NEXT: kvx.narrow %x
  kvx.encode (%a, %b, %c, %d) {
    %level = kvx.narrow %a
    kvx.yield %level
  }
}

// CHECK: kvx.format @ternary_twin levels e5m2 {
// CHECK-NEXT: kvx.encode (%x, %top) {
kvx.format @ternary_twin levels e5m2 {
  kvx.encode (%a, %b) { kvx.yield %a }
}

// CHECK: kvx.cache @"all-of-it" {
// CHECK-NEXT: kvx.model layers 8 q_heads 4 kv_heads 2 head_dim 192 value_dim 128 dtype bf16 sliding_window 64 softcap 50 scale 0.11472 sinks
// CHECK-NEXT: kvx.keys @ternary bits 2 group 48xD residual block<96> rotation hadamard<32, stride 2>
// CHECK-NEXT: kvx.values none
// CHECK-NEXT: kvx.layers 1 to -1 step 2 {
// CHECK-NEXT: kvx.keys group 16x1 residual none rotation none
// CHECK-NEXT: kvx.attention sliding_window 0 softcap 0 scale 1
// CHECK: kvx.layers 3 {
// CHECK-NEXT: kvx.values @min_max bits 3 group 1x32 residual sliding<5> rotation hadamard<16>
kvx.cache @"all-of-it" {
  kvx.model sinks scale 0.11472 softcap 50.0 sliding_window 64 dtype bf16
            value_dim 128 head_dim 192 kv_heads 2 q_heads 4 layers 8
  kvx.keys @ternary rotation hadamard<32, stride 2> residual block<96> group 48xD bits 2
  kvx.values none
  kvx.layers 1 to -1 step 2 {
    kvx.keys group 16x1 residual none rotation none
    kvx.attention sliding_window 0 softcap 0 scale 1
  }
  kvx.layers 3 { kvx.values @min_max bits 3 group 1x32 residual sliding<5> rotation hadamard<16> }
}

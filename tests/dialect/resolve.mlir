// RUN: kvx-opt %s --kvx-resolve -o %t
// RUN: FileCheck %s --input-file %t --implicit-check-not @unused
// RUN: kvx-opt %t --kvx-resolve | diff %t -

kvx.format @unused levels uniform { kvx.encode (%x, %top) { kvx.yield %x } }
// The spec's own format hides the shipped one.
kvx.format @nf4 levels table [-1, 0, 1] { kvx.encode (%x, %top) { kvx.yield %x } }

kvx.cache @mixed {
  kvx.model layers 12 q_heads 4 head_dim 64 sliding_window 128
  kvx.keys @min_max bits 2 group 32x1 residual block<128>
  kvx.values @nf4
  kvx.layers 0 to 1 { kvx.keys bits 4 }
  kvx.layers 0 { kvx.keys @e4m3_absmax group 1xD }
  kvx.layers 3 to -1 step 4 {
    kvx.values none
    kvx.attention sliding_window 0
  }
}

// CHECK: kvx.version 1
// CHECK: kvx.format @e4m3_absmax levels e4m3 {
// CHECK: kvx.format @nf4 levels table [-1, 0, 1] {
// CHECK: kvx.format @min_max levels uniform {
// CHECK: kvx.cache @mixed {
// CHECK-NEXT: kvx.model layers 12 q_heads 4 kv_heads 4 head_dim 64 dtype f16 sliding_window 128{{$}}
// CHECK-NEXT: kvx.keys @min_max bits 2 group 32x1 residual block<128>
// CHECK-NEXT: kvx.values @nf4 bits 2{{$}}
// CHECK-NEXT: kvx.layers 0 {
// CHECK-NEXT:   kvx.keys @e4m3_absmax bits 8 group 1xD{{$}}
// CHECK-NEXT: }
// CHECK-NEXT: kvx.layers 1 {
// CHECK-NEXT:   kvx.keys @min_max bits 4 group 32x1 residual block<128>
// CHECK-NEXT: }
// CHECK-NEXT: kvx.layers 3 to 11 step 4 {
// CHECK-NEXT:   kvx.values none
// CHECK-NEXT:   kvx.attention sliding_window 0

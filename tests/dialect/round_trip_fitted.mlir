// RUN: kvx-opt %s | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --mlir-print-op-generic | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --kvx-resolve | kvx-opt --kvx-resolve | FileCheck %s

// CHECK: kvx.format @fitted levels table [-1, 1] or [-2, -1, 1, 2] ties up {
kvx.format @fitted levels table [-1, 1] or [-2, -1, 1, 2] ties up {
  // CHECK-NEXT: kvx.parameters (%min, %max, %peak, %top) -> (e8m0, e4m3) {
  // CHECK-NEXT: %[[SUM:.*]] = kvx.sum (%[[X:.*]]) {
  // CHECK-NEXT: arith.subf %[[X]], %min
  // CHECK-NEXT: kvx.nearest
  // CHECK: kvx.round %[[SUM]] to e8m0
  kvx.parameters (%a, %b, %c, %d) -> (e8m0, e4m3) {
    %sum = kvx.sum (%x) {
      %height = arith.subf %x, %a : f32
      %level = kvx.nearest %height
      kvx.yield %level
    }
    %scale = kvx.round %sum to e8m0
    kvx.yield %scale, %a
  }
  kvx.encode (%a, %b, %c, %d) { kvx.yield %a }
  // CHECK: kvx.refit (%scale, %offset, %top) {
  // CHECK-NEXT: kvx.sum (%{{.*}}, %[[LEVEL:.*]]) {
  // CHECK-NEXT: kvx.yield %[[LEVEL]]
  kvx.refit (%a, %b, %c) {
    %sum = kvx.sum (%x, %level) { kvx.yield %level }
    kvx.yield %a, %sum
  }
}

// CHECK: kvx.keys @fitted bits 2 group 1xD rotation hadamard<D, signed> mean auto
// CHECK-NEXT: kvx.values @fitted bits 1 group 1x32 rotation hadamard<8, stride 3, signed> mean 48
// CHECK-NEXT: kvx.exact first 3
kvx.cache @centred {
  kvx.model q_heads 4 head_dim 96
  kvx.keys @fitted mean auto rotation hadamard<D, signed> group 1xD bits 2
  kvx.values @fitted bits 1 group 1x32 rotation hadamard<8, signed, stride 3> mean 48
  kvx.exact first 3
}

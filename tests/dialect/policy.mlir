// RUN: kvx-opt %s | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --mlir-print-op-generic | kvx-opt | FileCheck %s
// RUN: kvx-opt %s --kvx-resolve -o %t
// RUN: FileCheck %s --input-file %t --check-prefix RESOLVED --implicit-check-not value_norm
// RUN: kvx-opt %t --kvx-resolve | diff %t -

// CHECK: kvx.policy @min_max heavy 0.2655 recent window at prefill window 8 pool maximum<7> {
// CHECK-NEXT: %[[SUM:.*]] = kvx.signal attention
// CHECK: kvx.normalize %[[SUM]]
// RESOLVED: kvx.policy @min_max {
kvx.policy @min_max pool maximum<7> window 8 at prefill recent window heavy 0.2655 {
  %sum = kvx.signal attention
  %unused = kvx.signal value_norm
  %also_unused = arith.negf %unused : f32
  %priority = kvx.normalize %sum
  kvx.yield %priority
}

// CHECK: kvx.evict @min_max heavy 40 tokens pin_first 4 slack 3 min_length 9 pyramid 7 scope shared_budget sure 0.2 every 12 decay 0.92 pool none simulate
// RESOLVED: kvx.evict @min_max heavy 40 tokens recent window pin_first 4 slack 3 min_length 9 pyramid 7 at prefill scope shared_budget sure 0.2 window 8 every 12 decay 0.92 simulate
kvx.cache @c {
  kvx.model q_heads 4 head_dim 64
  kvx.evict @min_max simulate pool none decay 0.92 every 12 sure 0.2 scope shared_budget pyramid 7
            min_length 9 slack 3 pin_first 4 heavy 40 tokens
  kvx.keys @min_max bits 2 group 1x32
  kvx.values none
}

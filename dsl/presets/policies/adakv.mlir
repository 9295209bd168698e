// Ada-KV: as SnapKV, with one budget for a layer's heads
kvx.policy @adakv heavy 0.5 recent window at prefill window 32 pool average<5>
                  scope shared_budget sure 0.2 {
  %sum = kvx.signal attention
  kvx.yield %sum
}

// SnapKV: what the prompt's last 32 queries attend to, with its neighbours
kvx.policy @snapkv heavy 0.5 recent window at prefill window 32 pool average<5> {
  %sum = kvx.signal attention
  kvx.yield %sum
}

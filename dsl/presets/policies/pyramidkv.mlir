// PyramidKV: as SnapKV, with more tokens for the first layers than for the last
kvx.policy @pyramidkv heavy 0.5 recent window pyramid 20 at prefill window 8 pool maximum<7> {
  %sum = kvx.signal attention
  kvx.yield %sum
}

// TOVA: what the latest query attends to, with one set for a layer's heads
kvx.policy @tova recent 1 tokens scope each_layer {
  %last = kvx.signal last_attention
  kvx.yield %last
}

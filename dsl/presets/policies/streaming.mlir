// StreamingLLM: the first 4 tokens and the last 2000
kvx.policy @streaming heavy 0 tokens recent 2000 tokens pin_first 4 {
  %age = kvx.signal age
  %youth = arith.negf %age : f32
  kvx.yield %youth
}

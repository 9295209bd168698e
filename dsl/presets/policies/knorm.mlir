// The prompt's tokens whose keys are shortest; needs no attention
kvx.policy @knorm heavy 0.5 recent 0 tokens at prefill {
  %norm = kvx.signal key_norm
  %shortness = arith.negf %norm : f32
  kvx.yield %shortness
}

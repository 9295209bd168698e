// The prompt's tokens with the highest hints; a token with no hint ranks above all others
kvx.policy @scored heavy 0.5 recent 0 tokens at prefill {
  %hint = kvx.signal hint
  %highest = arith.constant 3.0e38 : f32
  %priority = arith.minnumf %hint, %highest : f32
  kvx.yield %priority
}

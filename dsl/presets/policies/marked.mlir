// Every token but those whose hints are negative, so the caller makes the choice
kvx.policy @marked heavy 1073741824 tokens recent 0 tokens threshold 0 at prefill {
  %hint = kvx.signal hint
  %highest = arith.constant 3.0e38 : f32
  %priority = arith.minnumf %hint, %highest : f32
  kvx.yield %priority
}

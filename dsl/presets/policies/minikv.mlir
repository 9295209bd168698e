// MiniKV: the prompt's tokens that have had the most attention
kvx.policy @minikv at prefill {
  %sum = kvx.signal attention
  kvx.yield %sum
}

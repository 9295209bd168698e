// H2O: the tokens that have had the most attention
kvx.policy @h2o {
  %sum = kvx.signal attention
  kvx.yield %sum
}

// Intel's H2O: attention for each query that could see the token, which is fairer to new ones
kvx.policy @h2o_mean {
  %sum = kvx.signal attention
  %queries = kvx.signal queries
  %one = arith.constant 1.0 : f32
  %divisor = arith.maxnumf %queries, %one : f32
  %mean = arith.divf %sum, %divisor : f32
  kvx.yield %mean
}

// Microscaling FP4: E2M1 levels, and the least power of two that clips nothing.
kvx.format @mxfp4 levels e2m1 {
  kvx.parameters (%min, %max, %peak, %top) -> (e8m0) {
    %highest = arith.constant 6.0 : f32
    %absmax = math.absf %peak : f32
    %wanted = arith.divf %absmax, %highest : f32
    %scale = kvx.round %wanted to e8m0
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %one = arith.constant 1.0 : f32
    %factor = arith.divf %one, %scale : f32
    %level = arith.mulf %x, %factor : f32
    kvx.yield %level
  }
}

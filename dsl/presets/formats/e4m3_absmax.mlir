// FP8 E4M3, scaled so that a group's largest magnitude is the largest level.
kvx.format @e4m3_absmax levels e4m3 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    %highest = arith.constant 448.0 : f32
    %absmax = math.absf %peak : f32
    %scale = arith.divf %absmax, %highest : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %level = arith.divf %x, %divisor : f32
    kvx.yield %level
  }
}

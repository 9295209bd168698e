// QLoRA's 4-bit NormalFloat: levels at quantiles of the normal distribution, from -1 to 1.
kvx.format @nf4 levels table [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0] bits 4 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    %absmax = math.absf %peak : f32
    kvx.yield %absmax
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

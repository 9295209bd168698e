// ExLlamaV2's quantizer: a group's largest magnitude is 2^(bits - 1) levels from zero, so a
// positive peak is clamped by one level.
kvx.format @absmax levels centered bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %center = math.ceil %middle : f32
    %absmax = math.absf %peak : f32
    %scale = arith.divf %absmax, %center : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %level = arith.divf %x, %divisor : f32
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %center = math.ceil %middle : f32
    %shifted = arith.addf %level, %center : f32
    %code = math.roundeven %shifted : f32
    kvx.yield %code
  }
}

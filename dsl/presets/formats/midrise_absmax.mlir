// ExLlamaV3's quantizer: levels at the middles of 2^bits equal steps from -absmax to absmax.
kvx.format @midrise_absmax levels symmetric bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) {
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %steps = math.ceil %middle : f32
    %absmax = math.absf %peak : f32
    %scale = arith.divf %absmax, %steps : f32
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

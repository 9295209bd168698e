// llama.cpp's q8_0: levels from -127 to 127, halves rounded away from zero.
kvx.format @ggml_absmax levels centered bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) {
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %highest = math.floor %middle : f32
    %absmax = math.absf %peak : f32
    %scale = arith.divf %absmax, %highest : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %zero = arith.constant 0.0 : f32
    %half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %reciprocal = arith.divf %one, %divisor : f32
    %inverse = arith.select %flat, %zero, %reciprocal : f32
    %middle = arith.mulf %top, %half : f32
    %center = math.ceil %middle : f32
    %product = arith.mulf %x, %inverse : f32
    %level = math.round %product : f32
    %code = arith.addf %level, %center : f32
    kvx.yield %code
  }
}

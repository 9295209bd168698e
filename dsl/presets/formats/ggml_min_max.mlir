// llama.cpp's q4_1 and q5_1: from a group's minimum to its maximum, halves rounded up.
kvx.format @ggml_min_max levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (f16, f16) {
    %range = arith.subf %max, %min : f32
    %scale = arith.divf %range, %top : f32
    kvx.yield %scale, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %zero = arith.constant 0.0 : f32
    %half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %reciprocal = arith.divf %one, %divisor : f32
    %inverse = arith.select %flat, %zero, %reciprocal : f32
    %height = arith.subf %x, %offset : f32
    %level = arith.mulf %height, %inverse : f32
    %code = arith.addf %level, %half : f32  // codes are truncated
    kvx.yield %code
  }
}

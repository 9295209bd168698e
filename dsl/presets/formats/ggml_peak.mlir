// llama.cpp's q4_0 and q5_0: the scale takes its sign from the group's peak, so that the peak gets
// the lowest level, which has no positive twin.
kvx.format @ggml_peak levels centered {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) {
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %center = math.ceil %middle : f32
    %lowest = arith.negf %center : f32
    %scale = arith.divf %peak, %lowest : f32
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
    %bias = arith.addf %middle, %one : f32  // the center and a half: codes are truncated
    %level = arith.mulf %x, %inverse : f32
    %code = arith.addf %level, %bias : f32
    kvx.yield %code
  }
}

// NVIDIA's FP4, with a global scale of 1: E2M1 levels, and a scale in E4M3.
kvx.format @nvfp4 levels e2m1 {
  kvx.parameters (%min, %max, %peak, %top) -> (e4m3) {
    %sixth = arith.constant 0.16666667 : f32
    %absmax = math.absf %peak : f32
    %wanted = arith.mulf %absmax, %sixth : f32
    %scale = kvx.round %wanted to e4m3
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %inverse = arith.divf %one, %scale : f32
    %factor = arith.select %flat, %zero, %inverse : f32
    %level = arith.mulf %x, %factor : f32
    kvx.yield %level
  }
}

// KVCacheX's asymmetric quantizer: from a group's minimum to its maximum, worked and stored in f32.
kvx.format @min_max_f32 levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (f32, f32) {
    %range = arith.subf %max, %min : f32
    %scale = arith.divf %range, %top : f32
    kvx.yield %scale, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %height = arith.subf %x, %offset : f32
    %level = arith.divf %height, %divisor : f32
    %code = math.roundeven %level : f32
    kvx.yield %code
  }
}

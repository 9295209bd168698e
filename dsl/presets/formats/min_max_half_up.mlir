// TurboQuant's values: levels spread evenly from a group's minimum to its maximum, with ties up.
kvx.format @min_max_half_up levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (f16, f16) {
    %tiny = arith.constant 1.0e-8 : f32
    %range = arith.subf %max, %min : f32
    %step = arith.divf %range, %top : f32
    %scale = arith.maxnumf %step, %tiny : f32
    kvx.yield %scale, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %half = arith.constant 0.5 : f32
    %height = arith.subf %x, %offset : f32
    %level = arith.divf %height, %scale : f32
    %code = arith.addf %level, %half : f32
    kvx.yield %code
  }
}

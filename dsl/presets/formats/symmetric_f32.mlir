// KVCacheX's symmetric quantizer: levels from -127 to 127 at 8 bits and from -7 to 7 at 4, worked
// and stored in f32.
kvx.format @symmetric_f32 levels centered bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (f32) {
    %half = arith.constant 0.5 : f32
    %tiny = arith.constant 1.0e-8 : f32
    %middle = arith.mulf %top, %half : f32
    %highest = math.floor %middle : f32
    %absmax = math.absf %peak : f32
    %reach = arith.maxnumf %absmax, %tiny : f32
    %scale = arith.divf %reach, %highest : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %half = arith.constant 0.5 : f32
    %middle = arith.mulf %top, %half : f32
    %center = math.ceil %middle : f32
    %quotient = arith.divf %x, %scale : f32
    %level = math.roundeven %quotient : f32
    %code = arith.addf %level, %center : f32
    kvx.yield %code
  }
}

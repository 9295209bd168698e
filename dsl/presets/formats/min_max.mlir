// KIVI's quantizer: levels spread evenly from a group's minimum to its maximum. For an f16 model
// each operation is rounded to f16, as it is in PyTorch.
kvx.format @min_max levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype, dtype) {
    %difference = arith.subf %max, %min : f32
    %range = kvx.narrow %difference
    %quotient = arith.divf %range, %top : f32
    %scale = kvx.narrow %quotient
    kvx.yield %scale, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1.0 : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %divisor = arith.select %flat, %one, %scale : f32
    %difference = arith.subf %x, %offset : f32
    %height = kvx.narrow %difference
    %quotient = arith.divf %height, %divisor : f32
    %level = kvx.narrow %quotient
    %code = math.roundeven %level : f32
    kvx.yield %code
  }
}

// llama.cpp's non-linear 4 bits. The codes come from the peak, and the stored scale from least
// squares, in which a value weighs as much as its square.
kvx.format @iq4_nl levels table [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113] ties up bits 4 {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) {
    %zero = arith.constant 0.0 : f32
    %tiny = arith.constant 1.0e-15 : f32
    %lowest = arith.constant -127.0 : f32
    %absmax = math.absf %peak : f32
    %flat = arith.cmpf olt, %absmax, %tiny : f32
    %step = arith.divf %peak, %lowest : f32
    %scale = arith.select %flat, %zero, %step : f32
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
  kvx.refit (%scale, %top) {
    %products = kvx.sum (%x, %level) {
      %weight = arith.mulf %x, %x : f32
      %weighted = arith.mulf %weight, %level : f32
      %term = arith.mulf %weighted, %x : f32
      kvx.yield %term
    }
    %squares = kvx.sum (%x, %level) {
      %weight = arith.mulf %x, %x : f32
      %weighted = arith.mulf %weight, %level : f32
      %term = arith.mulf %weighted, %level : f32
      kvx.yield %term
    }
    // The sums overflow only where the scale saturates anyway.
    %zero = arith.constant 0.0 : f32
    %huge = arith.constant 1.0e6 : f32
    %size = math.absf %scale : f32
    %flat = arith.cmpf oeq, %scale, %zero : f32
    %saturates = arith.cmpf ogt, %size, %huge : f32
    %stays = arith.ori %flat, %saturates : i1
    %fitted = arith.divf %products, %squares : f32
    %stored = arith.select %stays, %scale, %fitted : f32
    kvx.yield %stored
  }
}

// Evenly spaced levels for rotated numbers. The stored scale leaves the error at right angles to
// the group, so that errors average out over many values.
kvx.format @rms_unbiased levels symmetric {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    // Squares are taken relative to the peak, so that they cannot overflow.
    %one = arith.constant 1.0 : f32
    %tiny = arith.constant 1.0e-30 : f32
    %absmax = math.absf %peak : f32
    %size = arith.maxnumf %absmax, %tiny : f32
    %inverse = arith.divf %one, %size : f32
    %squares = kvx.sum (%x) {
      %relative = arith.mulf %x, %inverse : f32
      %square = arith.mulf %relative, %relative : f32
      kvx.yield %square
    }
    %count = kvx.sum (%x) { kvx.yield %one }
    %variance = arith.divf %squares, %count : f32
    %deviation = math.sqrt %variance : f32
    %rms = arith.mulf %deviation, %absmax : f32
    // The steps with the least squared error for a normal distribution.
    %step8 = arith.constant 0.031 : f32
    %top7 = arith.constant 127.0 : f32
    %best7 = arith.constant 0.057 : f32
    %has7 = arith.cmpf oeq, %top, %top7 : f32
    %step7 = arith.select %has7, %best7, %step8 : f32
    %top6 = arith.constant 63.0 : f32
    %best6 = arith.constant 0.104 : f32
    %has6 = arith.cmpf oeq, %top, %top6 : f32
    %step6 = arith.select %has6, %best6, %step7 : f32
    %top5 = arith.constant 31.0 : f32
    %best5 = arith.constant 0.188 : f32
    %has5 = arith.cmpf oeq, %top, %top5 : f32
    %step5 = arith.select %has5, %best5, %step6 : f32
    %top4 = arith.constant 15.0 : f32
    %best4 = arith.constant 0.335 : f32
    %has4 = arith.cmpf oeq, %top, %top4 : f32
    %step4 = arith.select %has4, %best4, %step5 : f32
    %top3 = arith.constant 7.0 : f32
    %best3 = arith.constant 0.586 : f32
    %has3 = arith.cmpf oeq, %top, %top3 : f32
    %step3 = arith.select %has3, %best3, %step4 : f32
    %top2 = arith.constant 3.0 : f32
    %best2 = arith.constant 0.996 : f32
    %has2 = arith.cmpf oeq, %top, %top2 : f32
    %step2 = arith.select %has2, %best2, %step3 : f32
    %top1 = arith.constant 1.0 : f32
    %best1 = arith.constant 1.596 : f32
    %has1 = arith.cmpf oeq, %top, %top1 : f32
    %step1 = arith.select %has1, %best1, %step2 : f32
    %scale = arith.mulf %rms, %step1 : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %one = arith.constant 1.0 : f32
    %tiny = arith.constant 1.0e-30 : f32
    %size = arith.maxnumf %scale, %tiny : f32
    %inverse = arith.divf %one, %size : f32
    %level = arith.mulf %x, %inverse : f32
    kvx.yield %level
  }
  kvx.refit (%scale, %top) {
    %one = arith.constant 1.0 : f32
    %tiny = arith.constant 1.0e-30 : f32
    %size = arith.maxnumf %scale, %tiny : f32
    %inverse = arith.divf %one, %size : f32
    %squares = kvx.sum (%x, %level) {
      %steps = arith.mulf %x, %inverse : f32
      %square = arith.mulf %steps, %steps : f32
      kvx.yield %square
    }
    %products = kvx.sum (%x, %level) {
      %steps = arith.mulf %x, %inverse : f32
      %product = arith.mulf %steps, %level : f32
      kvx.yield %product
    }
    %divisor = arith.maxnumf %products, %tiny : f32
    %ratio = arith.divf %squares, %divisor : f32
    %stored = arith.mulf %scale, %ratio : f32
    kvx.yield %stored
  }
}

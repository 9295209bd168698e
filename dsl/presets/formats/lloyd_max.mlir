// TurboQuant's keys: the levels with the least squared error for a normal distribution. The stored
// scale keeps the group's norm.
kvx.format @lloyd_max levels table [
    -2.1503496, -1.3431801, -0.7556455, -0.2449836, 0.2449836, 0.7556455, 1.3431801, 2.1503496] or [
    -2.7309222, -2.0684471, -1.6178818, -1.2562575, -0.9424483, -0.6568799, -0.3881378, -0.1284277,
    0.1284277, 0.3881378, 0.6568799, 0.9424483, 1.2562575, 1.6178818, 2.0684471, 2.7309222]
    ties up bits 3 to 4 {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) {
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
    kvx.yield %rms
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
    %levels = kvx.sum (%x, %level) {
      %square = arith.mulf %level, %level : f32
      kvx.yield %square
    }
    %divisor = arith.maxnumf %levels, %tiny : f32
    %ratio = arith.divf %squares, %divisor : f32
    %stretch = math.sqrt %ratio : f32
    %stored = arith.mulf %scale, %stretch : f32
    kvx.yield %stored
  }
}

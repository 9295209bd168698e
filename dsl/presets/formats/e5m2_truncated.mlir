// The high byte of a value's f16 form, which is FP8 E5M2 rounded toward zero. It has no scale.
kvx.format @e5m2_truncated levels e5m2 {
  kvx.encode (%x, %top) {
    %largest = arith.constant 65504.0 : f32
    %size = math.absf %x : f32
    %bounded = arith.minnumf %size, %largest : f32
    %half = kvx.round %bounded to f16

    // A normal number keeps its exponent and two bits of its fraction.
    %mask = arith.constant 0x7FE00000 : i32
    %bits = arith.bitcast %half : f32 to i32
    %kept = arith.andi %bits, %mask : i32
    %normal = arith.bitcast %kept : i32 to f32

    // Below 2^-14, levels are 2^-16 apart.
    %per_unit = arith.constant 65536.0 : f32
    %spacing = arith.constant 1.52587890625e-5 : f32
    %steps = arith.mulf %half, %per_unit : f32
    %whole = math.trunc %steps : f32
    %subnormal = arith.mulf %whole, %spacing : f32

    // Each is the coarser in its own range.
    %magnitude = arith.minnumf %normal, %subnormal : f32
    %level = math.copysign %magnitude, %x : f32
    kvx.yield %level
  }
}

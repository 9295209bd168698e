// RUN: kvx-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{this spec has version 2}}
kvx.version 2
kvx.syntax of the future

// -----

kvx.format @f levels uniform { kvx.encode (%x, %top) { kvx.yield %x } }
// expected-error @+1 {{kvx.version must come first}}
kvx.version 1

// -----

// expected-error @+1 {{a name starts with a letter}}
kvx.format @"../f" levels uniform {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{expected uniform, centered, e4m3, e5m2, table, symmetric or e2m1, not 'e3m4'}}
kvx.format @f levels e3m4 {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{expected a number}}
kvx.format @f levels table [one] {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{the number of levels in a table must be from 2 to 256, not 1}}
kvx.format @f levels table [1] {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{a table must ascend, but level 2 is not above level 1}}
kvx.format @f levels table [0, 1, 1] {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{level 1 must be at most 65504}}
kvx.format @f levels table [0, 1.0e40] {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{bits must be from 1 to 8, not 9}}
kvx.format @f levels uniform bits 2 to 9 {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{needs at least 8 bits, but allows at most 4}}
kvx.format @f levels e4m3 bits 4 {
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{a format needs a kvx.encode}}
kvx.format @f levels uniform {}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) { kvx.yield %x }
  // expected-error @+1 {{kvx.encode is given twice}}
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

kvx.format @f levels uniform {
  // expected-error @+1 {{expected kvx.parameters, kvx.encode or kvx.refit in kvx.format, not arith.constant}}
  %c = arith.constant 1.0 : f32
}

// -----

kvx.format @f levels uniform {
  // expected-error @+1 {{expected f16, bf16, f32, dtype, e4m3 or e8m0, not 'f64'}}
  kvx.parameters (%min, %max, %peak, %top) -> (f64) { kvx.yield %max }
}

// -----

kvx.format @f levels uniform {
  // expected-error @+1 {{takes (%min, %max, %peak, %top)}}
  kvx.parameters (%min, %max) -> (f16) { kvx.yield %max }
  kvx.encode (%x, %scale, %top) { kvx.yield %x }
}

// -----

kvx.format @f levels uniform {
  // expected-error @+1 {{must end in kvx.yield %scale, %offset}}
  kvx.parameters (%min, %max, %peak, %top) -> (f16, f16) { kvx.yield %max }
  kvx.encode (%x, %scale, %offset, %top) { kvx.yield %x }
}

// -----

kvx.format @f levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (f16) { kvx.yield %max }
  // expected-error @+1 {{takes (%x, %scale, %top)}}
  kvx.encode (%x, %top) { kvx.yield %x }
}

// -----

kvx.format @f levels uniform {
  // expected-error @+1 {{must end in kvx.yield %code}}
  kvx.encode (%x, %top) {}
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{math.exp cannot be used in a format; expected arith.constant,}}
    %y = math.exp %x : f32
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{a format computes in f32, i32 and i1, not 'f64'}}
    %y = arith.constant 1.0 : f64
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    %less = arith.cmpf olt, %x, %top : f32
    // expected-error @+1 {{arith.sitofp cannot work on i1}}
    %y = arith.sitofp %less : i1 to f32
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{takes no fastmath or overflow flags}}
    %y = arith.mulf %x, %x fastmath<contract> : f32
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    %i = arith.fptosi %x : f32 to i32
    // expected-error @+1 {{takes no fastmath or overflow flags}}
    %j = arith.addi %i, %i overflow<nsw> : i32
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{expected f16, bf16, e4m3 or e8m0, not 'f32'}}
    %y = kvx.round %x to f32
    kvx.yield %x
  }
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{kvx.sum cannot be used in}}
    %y = kvx.sum (%v) { kvx.yield %v }
    kvx.yield %y
  }
}

// -----

kvx.format @f levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (e4m3) {
    // expected-error @+1 {{this kvx.sum takes (%x)}}
    %y = kvx.sum (%x, %level) { kvx.yield %level }
    kvx.yield %y
  }
  kvx.encode (%x, %scale, %top) { kvx.yield %x }
}

// -----

// expected-error @+1 {{a kvx.refit needs a kvx.parameters}}
kvx.format @f levels uniform {
  kvx.encode (%x, %top) { kvx.yield %x }
  kvx.refit (%scale, %top) { kvx.yield %scale }
}

// -----

// expected-error @+1 {{each table must need more bits than the one before it}}
kvx.format @f levels table [0, 1, 2] or [0, 1, 2, 3] {
  kvx.encode (%x, %top) { kvx.yield %x }
}

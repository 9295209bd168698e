kvx.version 1

kvx.format @fitted levels symmetric bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    %0 = arith.subf %max, %min : f32
    %1 = arith.divf %0, %top : f32
    kvx.yield %1
  }
  kvx.encode (%x, %scale, %top) {
    %0 = arith.divf %x, %scale : f32
    %1 = kvx.nearest %0
    kvx.yield %1
  }
  kvx.refit (%scale, %top) {
    %0 = kvx.sum (%arg0, %arg1) {
      %3 = arith.mulf %arg0, %arg1 : f32
      kvx.yield %3
    }
    %1 = kvx.sum (%arg0, %arg1) {
      %3 = arith.mulf %arg1, %arg1 : f32
      kvx.yield %3
    }
    %2 = arith.divf %0, %1 : f32
    kvx.yield %2
  }
}

kvx.format @min_max_f32 levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (f32, f32) {
    %0 = arith.subf %max, %min : f32
    %1 = arith.divf %0, %top : f32
    kvx.yield %1, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %0 = arith.cmpf oeq, %scale, %cst : f32
    %1 = arith.select %0, %cst_0, %scale : f32
    %2 = arith.subf %x, %offset : f32
    %3 = arith.divf %2, %1 : f32
    %4 = math.roundeven %3 : f32
    kvx.yield %4
  }
}

kvx.format @min_max levels uniform {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype, dtype) {
    %0 = arith.subf %max, %min : f32
    %1 = kvx.narrow %0
    %2 = arith.divf %1, %top : f32
    %3 = kvx.narrow %2
    kvx.yield %3, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %0 = arith.cmpf oeq, %scale, %cst : f32
    %1 = arith.select %0, %cst_0, %scale : f32
    %2 = arith.subf %x, %offset : f32
    %3 = kvx.narrow %2
    %4 = arith.divf %3, %1 : f32
    %5 = kvx.narrow %4
    %6 = math.roundeven %5 : f32
    kvx.yield %6
  }
}

kvx.format @nvfp4 levels e2m1 {
  kvx.parameters (%min, %max, %peak, %top) -> (e4m3) {
    %cst = arith.constant 0.166666672 : f32
    %0 = math.absf %peak : f32
    %1 = arith.mulf %0, %cst : f32
    %2 = kvx.round %1 to e4m3
    kvx.yield %2
  }
  kvx.encode (%x, %scale, %top) {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %0 = arith.cmpf oeq, %scale, %cst : f32
    %1 = arith.divf %cst_0, %scale : f32
    %2 = arith.select %0, %cst, %1 : f32
    %3 = arith.mulf %x, %2 : f32
    kvx.yield %3
  }
}

kvx.policy @hinted {
  %0 = kvx.signal hint
  kvx.yield %0
}

kvx.cache @sample {
  kvx.model layers 3 q_heads 2 kv_heads 1 head_dim 16 dtype f16 scale 0.5
  kvx.keys @fitted bits 8 group 1xD residual sliding<16> rotation hadamard<D, signed> mean 16
  kvx.values @min_max_f32 bits 8 group 1x16 residual block<32>
  kvx.exact first 3
  kvx.layers 1 {
    kvx.attention none
  }
  kvx.layers 2 {
    kvx.keys @min_max bits 5 group 16x1 residual block<32>
    kvx.values @nvfp4 bits 4 group 1x16
    kvx.attention q_heads 4 scale 0.25
  }
  kvx.evict @hinted heavy 100 tokens recent 20 tokens pin_first 2 threshold 30 at prefill scope each_head
}

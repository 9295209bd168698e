kvx.version 1

kvx.format @plain levels uniform bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype, dtype) {
    %0 = arith.subf %max, %min : f32
    %1 = arith.divf %0, %top : f32
    kvx.yield %1, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %0 = arith.subf %x, %offset : f32
    %1 = arith.divf %0, %scale : f32
    %2 = math.roundeven %1 : f32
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

kvx.policy @hinted {
  %0 = kvx.signal hint
  kvx.yield %0
}

kvx.cache @sample {
  kvx.model layers 2 q_heads 2 kv_heads 1 head_dim 16 dtype f16 scale 0.5
  kvx.keys @plain bits 8 group 1xD residual sliding<16>
  kvx.values @min_max_f32 bits 8 group 1x16 residual block<32>
  kvx.layers 1 {
    kvx.attention scale 0.25
  }
  kvx.evict @hinted heavy 100 tokens recent 20 tokens pin_first 2 at prefill scope each_head
}

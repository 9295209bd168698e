// A sample of every part of the dialect: a format, a policy, a model and a range of layers.
kvx.version 1

kvx.format @plain levels uniform bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype, dtype) {
    %range = arith.subf %max, %min : f32
    %scale = arith.divf %range, %top : f32
    kvx.yield %scale, %min
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %height = arith.subf %x, %offset : f32
    %level = arith.divf %height, %scale : f32
    %code = math.roundeven %level : f32
    kvx.yield %code
  }
}

kvx.policy @hinted {
  %hint = kvx.signal hint
  kvx.yield %hint
}

kvx.cache @sample {
  kvx.model  layers 2 q_heads 2 kv_heads 1 head_dim 16 dtype f16 scale 0.5
  kvx.keys   @plain bits 8 group 1xD residual sliding<16>
  kvx.values @min_max_f32 bits 8 group 1x16 residual block<32>
  kvx.evict  @hinted heavy 100 tokens recent 20 tokens pin_first 2 at prefill
  kvx.layers -1 { kvx.attention scale 0.25 }
}

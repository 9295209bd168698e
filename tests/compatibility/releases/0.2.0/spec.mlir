// A sample of every part of the dialect: a format, a policy, a model and ranges of layers.
kvx.version 1

kvx.format @fitted levels symmetric bits 2 to 8 {
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) {
    %range = arith.subf %max, %min : f32
    %scale = arith.divf %range, %top : f32
    kvx.yield %scale
  }
  kvx.encode (%x, %scale, %top) {
    %height = arith.divf %x, %scale : f32
    %level = kvx.nearest %height
    kvx.yield %level
  }
  kvx.refit (%scale, %top) {
    %products = kvx.sum (%x, %level) {
      %term = arith.mulf %x, %level : f32
      kvx.yield %term
    }
    %squares = kvx.sum (%x, %level) {
      %term = arith.mulf %level, %level : f32
      kvx.yield %term
    }
    %fitted = arith.divf %products, %squares : f32
    kvx.yield %fitted
  }
}

kvx.policy @hinted {
  %hint = kvx.signal hint
  kvx.yield %hint
}

kvx.cache @sample {
  kvx.model  layers 3 q_heads 2 kv_heads 1 head_dim 16 dtype f16 scale 0.5
  kvx.keys   @fitted bits 8 group 1xD rotation hadamard<D, signed> mean 16 residual sliding<16>
  kvx.values @min_max_f32 bits 8 group 1x16 residual block<32>
  kvx.exact  first 3
  kvx.evict  @hinted heavy 100 tokens recent 20 tokens pin_first 2 threshold 30.0 at prefill
  kvx.layers 1 { kvx.attention none }
  kvx.layers -1 {
    kvx.attention q_heads 4 scale 0.25
    kvx.keys   @min_max bits 5 group 16x1 residual block<32>
    kvx.values @nvfp4 group 1x16
  }
}

// RUN: kvx-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{a name starts with a letter}}
kvx.cache @"c;int x" {}

// -----

// expected-error @+1 {{a cache needs both kvx.keys and kvx.values}}
kvx.cache @c {
  kvx.keys none
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{kvx.keys is given twice in this kvx.cache}}
  kvx.keys none
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{expected kvx.model, kvx.keys, kvx.values, kvx.exact, kvx.layers or kvx.evict in kvx.cache}}
  kvx.attention sliding_window 4
}

// -----

kvx.cache @c {
  // expected-error @+1 {{expected none, bits, group, residual, rotation or mean, not 'bit'}}
  kvx.keys @f bit 2
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{'bits' is given twice}}
  kvx.keys @f bits 2 bits 4
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{kvx.keys needs a @format, or 'none'}}
  kvx.keys bits 2
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{takes no format or other clause}}
  kvx.keys none residual sliding<4>
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{bits must be from 1 to 8, not 0}}
  kvx.keys @f bits 0
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{expected a group of TOKENSxCHANNELS}}
  kvx.keys @f group 32
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{expected a group of TOKENSxCHANNELS}}
  kvx.keys @f group 1x0
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{a group is 1xG, Gx1, 1xD or GxD}}
  kvx.keys @f group 16x16
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{a group's tokens must be a multiple of 16 from 16 to 128, not 256}}
  kvx.keys @f group 256x1
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{a group's channels must be a multiple of 16 from 16 to 512, not 24}}
  kvx.keys @f group 1x24
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{expected block, sliding or none, not '128'}}
  kvx.keys @f residual 128
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{the residual length must be from 0 to 4096, not -1}}
  kvx.keys @f residual sliding<-1>
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{expected hadamard or none, not 'givens'}}
  kvx.keys @f rotation givens<2>
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{a rotation's size is a power of two}}
  kvx.keys @f rotation hadamard<24>
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{their product is at most 512}}
  kvx.keys @f rotation hadamard<128, stride 8>
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the number of layers must be from 1 to 1024, not 0}}
  kvx.model layers 0
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the number of query heads must be from 1}}
  kvx.model q_heads 0
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the number of KV heads must be from 1}}
  kvx.model kv_heads 0
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the head dim must be from 16 to 512, not 576}}
  kvx.model head_dim 576
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the values' head dim must be from 16 to 512, not 8}}
  kvx.model value_dim 8
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{a layer has a sliding_window or a chunk, and not both}}
  kvx.model sliding_window 8 chunk 8
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  kvx.layers 0 {
    // expected-error @+1 {{the layers have no KV cache, so it takes no other clause}}
    kvx.attention none head_dim 64
  }
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{expected f16 or bf16, not 'f32'}}
  kvx.model dtype f32
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the sliding window must be from 0}}
  kvx.model sliding_window -1
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the soft cap must be positive and at most 1000}}
  kvx.model softcap -1
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the attention scale must be positive and finite}}
  kvx.layers 0 { kvx.attention scale 0 }
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{a layer must be from -1024 to 1023, not 5000}}
  kvx.layers 0 to 5000 {}
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the step must be from 1}}
  kvx.layers 0 to 3 step 0 {}
}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{expected kvx.keys, kvx.values or kvx.attention in kvx.layers}}
  kvx.layers 0 { kvx.layers 0 {} }
}

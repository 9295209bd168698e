// RUN: kvx-opt %s --split-input-file --verify-diagnostics --kvx-resolve

// expected-error @+1 {{a spec needs a kvx.cache}}
module {}

// -----

kvx.cache @c {
  kvx.keys none
  kvx.values none
}
// expected-error @+1 {{a spec has only one kvx.cache}}
kvx.cache @c {
  kvx.keys none
  kvx.values none
}

// -----

// expected-error @+1 {{expected kvx.version, kvx.format, kvx.policy or kvx.cache, not arith.constant}}
%c = arith.constant 1 : i32

// -----

// expected-error @+1 {{the model's geometry is missing: give --model FILE, or --q-heads, --kv-heads and --head-dim}}
kvx.cache @c {
  kvx.keys none
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{give --model FILE, or --head-dim,}}
  kvx.model q_heads 2
  kvx.keys none
  kvx.values none
}

// -----

kvx.cache @c {
  // expected-error @+1 {{query heads, 6, must be a multiple of the number of KV heads, 4}}
  kvx.model q_heads 6 kv_heads 4 head_dim 64
  kvx.keys none
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{there is no format @minmax; the formats are @absmax,}}
  kvx.keys @minmax
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{@min_max needs 'bits', from 1 to 8}}
  kvx.keys @min_max group 1x32
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{@min_max needs a 'group'}}
  kvx.keys @min_max bits 2
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{@e4m3_absmax takes 8 bits, not 4}}
  kvx.keys @e4m3_absmax bits 4 group 1xD
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{has no kvx.parameters, so it takes no group}}
  kvx.keys @e5m2_truncated group 1x32
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  // expected-error @+1 {{residual length, 100, must be a multiple of its group size, 32}}
  kvx.keys @min_max bits 2 group 32x1 residual block<100>
  kvx.values none
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{these layers are not quantized, so this needs a @format}}
  kvx.layers 1 { kvx.keys bits 4 }
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{there is no layer 4: the model's layers are 0 to 3}}
  kvx.layers 2 to 4 { kvx.keys none }
}

// -----

kvx.cache @c {
  kvx.model layers 4 q_heads 2 head_dim 64
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{the first layer, 3, comes after the last, 1}}
  kvx.layers -1 to 1 { kvx.attention sliding_window 8 }
}

// -----

kvx.cache @c {
  kvx.model q_heads 4 head_dim 64
  // expected-error @+1 {{a mean needs a group within one token}}
  kvx.keys @min_max bits 2 group 32x1 mean 64
  kvx.values none
}

// -----

// expected-error @+1 {{a block's residual length, 64, must be a multiple of its mean's 128 tokens}}
kvx.cache @c {
  kvx.model q_heads 4 head_dim 64
  kvx.keys @min_max bits 2 group 1xD residual block<64> mean 128
  kvx.values none
}

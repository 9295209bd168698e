// RUN: kvx-opt %s --kvx-resolve --split-input-file --verify-diagnostics

kvx.policy @p {
  // expected-error @+1 {{prompt or max_attention, not 'luck'}}
  %x = kvx.signal luck
}

// -----

kvx.policy @p {
  %age = kvx.signal age
  // expected-error @+1 {{must end in kvx.yield %priority}}
  kvx.yield %age, %age
}

// -----

kvx.policy @p {
  %age = kvx.signal age
  // expected-error @+1 {{kvx.narrow cannot be used in a policy}}
  %x = kvx.narrow %age
  kvx.yield %x
}

// -----

kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    // expected-error @+1 {{kvx.signal cannot be used in a format}}
    %age = kvx.signal age
    kvx.yield %age
  }
}

// -----

// expected-error @+1 {{a name starts with a letter}}
kvx.policy @"a\22b" {
  %age = kvx.signal age
  kvx.yield %age
}

// -----

// expected-error @+1 {{cannot be called none}}
kvx.policy @none {
  %age = kvx.signal age
  kvx.yield %age
}

// -----

kvx.policy @p {
  %age = kvx.signal age
  kvx.yield %age
}
// expected-error @+1 {{already a policy @p}}
kvx.policy @p {
  %age = kvx.signal age
  kvx.yield %age
}

// -----

// expected-error @+1 {{normalize at most 8 times}}
kvx.policy @p {
  %0 = kvx.signal age
  %1 = kvx.normalize %0
  %2 = kvx.normalize %1
  %3 = kvx.normalize %2
  %4 = kvx.normalize %3
  %5 = kvx.normalize %4
  %6 = kvx.normalize %5
  %7 = kvx.normalize %6
  %8 = kvx.normalize %7
  %9 = kvx.normalize %8
  kvx.yield %9
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{there is no policy 'lru'; the policies are adakv, h2o,}}
  kvx.evict @lru
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{from 0 to 1, not 40; a count is written as '64 tokens'}}
  kvx.evict @h2o heavy 40
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{expected a whole number}}
  kvx.evict @h2o recent 0.5 tokens
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{only 'recent' can be the window}}
  kvx.evict @h2o heavy window
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{would keep nothing}}
  kvx.evict @h2o heavy 0 recent 0 tokens
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{must be odd}}
  kvx.evict @h2o pool average<4>
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{decay must be above 0}}
  kvx.evict @h2o decay 1.5
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{steps between observations must be from 1}}
  kvx.evict @h2o every 0
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{expected prefill or every_step, not 'dawn'}}
  kvx.evict @h2o at dawn
}

// -----

kvx.cache @c {
  kvx.model q_heads 1 head_dim 16
  kvx.keys none
  kvx.values none
  // expected-error @+1 {{keeps one set for all layers}}
  kvx.evict @h2o scope all_layers pyramid 7
}

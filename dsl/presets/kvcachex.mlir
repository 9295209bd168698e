// KVCacheX's layout: 8 bits, with one scale for 48 tokens
kvx.cache @kvcachex {
  kvx.keys   @symmetric_f32 bits 8 group 48xD residual sliding<96>
  kvx.values @symmetric_f32 bits 8 group 48xD residual sliding<96>
}

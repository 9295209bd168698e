// KVCacheX: 8 bits, with one scale for 48 tokens, and 384 tokens kept
kvx.cache @kvcachex {
  kvx.keys   @symmetric_f32 bits 8 group 48xD residual sliding<96>
  kvx.values @symmetric_f32 bits 8 group 48xD residual sliding<96>
  kvx.evict  @kvcachex
}

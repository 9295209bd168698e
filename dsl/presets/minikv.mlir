// MiniKV: 2 bits in groups of 16, and half of the prompt evicted
kvx.cache @minikv {
  kvx.keys   @min_max bits 2 group 16x1 residual block<128>
  kvx.values @min_max bits 2 group 1x16 residual block<128>
  kvx.evict  @minikv
}

// KIVI: 2 bits, keys grouped along tokens and values along channels
kvx.cache @kivi {
  kvx.keys   @min_max bits 2 group 32x1 residual block<128>
  kvx.values @min_max bits 2 group 1x32 residual sliding<128>
}

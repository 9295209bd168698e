// Microscaling FP4, with a power of two for 32 values
kvx.cache @mxfp4 {
  kvx.keys   @mxfp4 group 1x32
  kvx.values @mxfp4 group 1x32
}

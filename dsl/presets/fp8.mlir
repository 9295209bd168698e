// FP8 E4M3, with a scale for each token
kvx.cache @fp8 {
  kvx.keys   @e4m3_absmax group 1xD
  kvx.values @e4m3_absmax group 1xD
}

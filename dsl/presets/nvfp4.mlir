// NVIDIA's FP4, with an FP8 scale for 16 values
kvx.cache @nvfp4 {
  kvx.keys   @nvfp4 group 1x16
  kvx.values @nvfp4 group 1x16
}

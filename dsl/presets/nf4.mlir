// 4-bit NormalFloat, with a scale for 64 channels
kvx.cache @nf4 {
  kvx.keys   @nf4 group 1x64
  kvx.values @nf4 group 1x64
}

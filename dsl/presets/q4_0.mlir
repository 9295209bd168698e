// llama.cpp's 4 bits, with a scale for 32 channels
kvx.cache @q4_0 {
  kvx.keys   @ggml_peak bits 4 group 1x32
  kvx.values @ggml_peak bits 4 group 1x32
}

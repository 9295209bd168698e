// llama.cpp's 5 bits, with a scale for 32 channels
kvx.cache @q5_0 {
  kvx.keys   @ggml_peak bits 5 group 1x32
  kvx.values @ggml_peak bits 5 group 1x32
}

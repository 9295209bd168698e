// llama.cpp's 8 bits, with a scale for 32 channels
kvx.cache @q8_0 {
  kvx.keys   @ggml_absmax bits 8 group 1x32
  kvx.values @ggml_absmax bits 8 group 1x32
}

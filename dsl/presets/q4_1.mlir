// llama.cpp's 4 bits, with a scale and an offset for 32 channels
kvx.cache @q4_1 {
  kvx.keys   @ggml_min_max bits 4 group 1x32
  kvx.values @ggml_min_max bits 4 group 1x32
}

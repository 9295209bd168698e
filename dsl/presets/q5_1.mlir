// llama.cpp's 5 bits, with a scale and an offset for 32 channels
kvx.cache @q5_1 {
  kvx.keys   @ggml_min_max bits 5 group 1x32
  kvx.values @ggml_min_max bits 5 group 1x32
}

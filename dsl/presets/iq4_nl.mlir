// llama.cpp's IQ4_NL: 4 bits, with non-linear levels
kvx.cache @iq4_nl {
  kvx.keys   @iq4_nl group 1x32
  kvx.values @iq4_nl group 1x32
}

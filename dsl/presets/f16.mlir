// No compression: the model's own 16 bits
kvx.cache @f16 {
  kvx.keys   none
  kvx.values none
}

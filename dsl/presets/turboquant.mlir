// TurboQuant as in vLLM: 3 or 4 bits, with rotated keys
kvx.cache @turboquant {
  kvx.keys   @lloyd_max bits 4 group 1xD rotation hadamard<D>
  kvx.values @min_max_half_up bits 4 group 1xD
}

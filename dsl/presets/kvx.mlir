// kvx's own: rotated, with centred keys and exact first tokens
kvx.cache @kvx {
  kvx.keys   @rms_norm_kept bits 4 group 1xD rotation hadamard<D, signed> residual sliding<128> mean auto
  kvx.values @rms_unbiased bits 4 group 1xD rotation hadamard<D, signed> residual sliding<128>
  kvx.exact first 4
}

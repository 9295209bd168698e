// ExLlamaV2's Q6: 8-bit keys and 4-bit values, after a Hadamard rotation
kvx.cache @"exl2-q6" {
  kvx.keys   @absmax bits 8 group 1x32 rotation hadamard<32, stride 2>
  kvx.values @absmax bits 4 group 1x32 rotation hadamard<32, stride 2>
}

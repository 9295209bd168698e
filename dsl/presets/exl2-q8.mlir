// ExLlamaV2's Q8: 8 bits, after a Hadamard rotation
kvx.cache @"exl2-q8" {
  kvx.keys   @absmax bits 8 group 1x32 rotation hadamard<32, stride 2>
  kvx.values @absmax bits 8 group 1x32 rotation hadamard<32, stride 2>
}

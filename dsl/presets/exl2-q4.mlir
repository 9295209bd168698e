// ExLlamaV2's Q4: 4 bits, after a Hadamard rotation
kvx.cache @"exl2-q4" {
  kvx.keys   @absmax bits 4 group 1x32 rotation hadamard<32, stride 2>
  kvx.values @absmax bits 4 group 1x32 rotation hadamard<32, stride 2>
}

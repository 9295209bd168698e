// ExLlamaV3's cache: 2 to 8 bits, after a Hadamard rotation
kvx.cache @exl3 {
  kvx.keys   @midrise_absmax bits 4 group 1x32 rotation hadamard<32>
  kvx.values @midrise_absmax bits 4 group 1x32 rotation hadamard<32>
}

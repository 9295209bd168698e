// ExLlamaV2's 8 bits: the high byte of each f16
kvx.cache @"exl2-8bit" {
  kvx.keys   @e5m2_truncated
  kvx.values @e5m2_truncated
}

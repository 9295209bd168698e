kvx.cache @engine {
  kvx.keys   @min_max bits 4 group 1x16
  kvx.values @min_max bits 4 group 1x16
}

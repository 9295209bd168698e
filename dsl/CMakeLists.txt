add_library(kvx_dsl STATIC
  clauses.cpp
  dialects.cpp
  kvx_dialect.cpp
  kvx_syntax.cpp
  kvx_verify.cpp
  limits.cpp
  lane/lane.cpp)
kvx_use_mlir(kvx_dsl)
kvx_tablegen(kvx_dsl lane/lane lane)
kvx_tablegen(kvx_dsl kvx kvx)
target_link_libraries(kvx_dsl PUBLIC
  MLIRArithDialect MLIRGPUDialect MLIRIR MLIRMathDialect MLIRParser MLIRSCFDialect MLIRVectorDialect)

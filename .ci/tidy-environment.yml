# From version 22 on, clang-tidy skips system headers, where 21 spends nine tenths of its time. It
# cannot share an environment with LLVM 21.
name: kvx-tidy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - libclang13=22.1

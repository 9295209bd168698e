name: kvx
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Compiler and build
  - cxx-compiler
  - gxx=15
  - clangxx=21.1.8
  - lld=21.1.8
  - cmake>=3.28
  - ninja
  - ccache
  - mlir=21.1.8
  - llvmdev=21.1.8
  - zlib
  - zstd
  # Targets
  - cuda-version=13.0
  - cuda-nvrtc-dev=13.0
  - cuda-cudart-dev=13.0
  - cuda-cuobjdump=13.0
  - cuda-nvdisasm=13.0
  - spirv-tools=2026.4
  - libvulkan-headers
  - libvulkan-loader
  - mesa-lavapipe=26
  - vulkan-validation-layers
  # Libraries
  - cli11
  - dlpack
  - nlohmann_json
  # Tests and lint
  - gtest
  - lit
  - clang-tools=21.1.8
  - python=3.12
  - numpy
  - safetensors
  - pytest
  - ruff
  - mypy
  - shellcheck

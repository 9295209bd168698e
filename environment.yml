name: kvx
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Compiler and build
  - cxx-compiler=2.0.0
  - gxx=15.3.0
  - sysroot_linux-64=2.28  # the oldest glibc that the wheel runs on
  - clangxx=21.1.8
  - lld=21.1.8
  - cmake=4.4.4
  - ninja=1.13.2
  - mlir=21.1.8
  - llvmdev=21.1.8
  - zlib=1.3.2
  - zstd=1.5.7
  # Targets
  - cuda-version=13.0
  - cuda-nvrtc-dev=13.0.88
  - cuda-cudart-dev=13.0.96
  - cuda-cuobjdump=13.0.85
  - cuda-nvdisasm=13.0.85
  - spirv-tools=2026.4
  - libvulkan-headers=1.4.341.0
  - libvulkan-loader=1.4.341.0
  - mesa-lavapipe=26.1.6
  - vulkan-validation-layers=1.4.341.0
  # Libraries
  - cli11=2.7.2
  - dlpack=1.3
  - nlohmann_json=3.12.0
  - yaml-cpp=0.8.0
  # The Python package and its wheel
  - pytorch=2.13.0=cpu_generic*
  - transformers=5.17.0
  - accelerate=1.13.0
  - hatchling=1.32.4
  - patchelf=0.17.2
  # Tests and lint
  - gtest=1.18.0
  - compiler-rt=21.1.8
  - lit=22.1.1
  - pkg-config=0.29.2
  - clang-tools=21.1.8
  - python=3.12.15
  - numpy=2.5.4
  - safetensors=0.8.0
  - pytest=9.1.1
  - ruff=0.16.9
  - mypy=1.20.0
  - shellcheck=0.11.0

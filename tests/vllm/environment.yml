# Only these tests need vLLM, which takes several GB. `./dev test --full` installs it here.
name: kvx-vllm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - uv
  - libvulkan-loader=1.4.341.0

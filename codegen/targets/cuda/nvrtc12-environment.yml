# For a machine whose driver is for CUDA 12, and so cannot load what NVRTC 13 compiles. Every driver
# for CUDA 12 loads the cubins of this version.
name: kvx-nvrtc12
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-nvrtc=12.9.86

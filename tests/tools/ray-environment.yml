# Only the fleet's test needs Ray, so the project's environment leaves it out.
name: kvx-ray
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - ray-core=2.54.0
  - pytest=9.1.1

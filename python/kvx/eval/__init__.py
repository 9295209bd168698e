"""kvx-eval: what a cache costs in quality, and a scheme fitted to a model.

The command is the interface; the modules here may change between releases.
"""

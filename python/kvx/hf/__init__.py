"""A compressed cache for transformers 4.57 and 5."""

from kvx.hf._cache import Cache

__all__ = ["Cache"]

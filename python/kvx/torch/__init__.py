"""kvx's steps as PyTorch custom ops, for torch.compile and its CUDA graphs."""

from kvx.torch._cache import Cache
from kvx.torch._paged import PagedAttention

__all__ = ["Cache", "PagedAttention"]

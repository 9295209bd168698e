"""Compiles compressed KV caches, and runs them on CUDA and Vulkan.

`kvx.torch` adds a cache that `torch.compile` can trace, and `kvx.hf` one for transformers.
`kvx.vllm` is an attention backend, which vLLM finds by itself.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from kvx import _abi
from kvx._budget import Budget
from kvx._cache import Cache, Stats
from kvx._compile import compile
from kvx._device import Device, DeviceArray
from kvx._errors import (
    CommandError,
    DeviceError,
    Error,
    IncompatibleError,
    InternalError,
    InvalidArgumentError,
    InvalidStateError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)
from kvx._library import LayerInfo, Library, PagedLayout
from kvx._paged import PagedAttention, PagedPlan, Pool
from kvx._sequence import Contents, Sequence

__version__: str = _abi.runtime.kvx_version().decode()

__all__ = [
    "Budget",
    "Cache",
    "CommandError",
    "Contents",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "IncompatibleError",
    "InternalError",
    "InvalidArgumentError",
    "InvalidStateError",
    "LayerInfo",
    "Library",
    "NotFoundError",
    "OutOfMemoryError",
    "PagedAttention",
    "PagedLayout",
    "PagedPlan",
    "Pool",
    "Sequence",
    "Stats",
    "UnsupportedError",
    "compile",
]

if TYPE_CHECKING:
    from kvx import hf as hf
    from kvx import torch as torch
else:

    def __getattr__(name):
        if name not in ("hf", "torch"):
            raise AttributeError(f"module 'kvx' has no attribute {name!r}")
        try:
            return importlib.import_module(f"kvx.{name}")
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            message = f"kvx.{name} needs {error.name}, which the extra kvx[{name}] brings"
            raise ModuleNotFoundError(message, name=error.name) from None

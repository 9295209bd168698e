"""A cache whose steps are PyTorch custom ops, for torch.compile and its CUDA graphs."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any, NoReturn

import torch
import torch._dynamo

import kvx
from kvx._abi import runtime
from kvx._dlpack import CUDA

__all__ = ["Cache"]

# An op's arguments are tensors and numbers, so a cache goes by number. None is used twice: a graph
# that was recorded for one cache must not be replayed for another.
_caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile would specialize on 0 and 1


class Cache(kvx.Cache):
    """A `kvx.Cache` whose `step` and `append` can be traced, and whose pool is PyTorch's memory.

    `device` may also be PyTorch's: "cpu" means Vulkan. Call `plan` outside the compiled function.
    """

    def __init__(
        self,
        library: kvx.Library,
        device: kvx.Device | torch.device | str | None = None,
        **options: Any,
    ) -> None:
        chosen = library._first_device() if device is None else _device_for(device)
        on_gpu = chosen._place[0] == CUDA and torch.cuda.is_available()
        home = torch.device(chosen.id if on_gpu else "cpu")
        if on_gpu:
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=home)
            options.setdefault("allocator", allocate)
        super().__init__(library, chosen, **options)
        self._number = next(_numbers)
        _caches[self._number] = self
        # Every op claims to write this, so that none is dropped, merged or moved past another.
        with torch.inference_mode(False):
            self._order = torch.zeros(1, device=home)
        torch._dynamo.mark_static_address(self._order, guard=False)

    def step(
        self,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        *,
        out: Any = None,
        lse: Any = None,
        sinks: Any = None,
        hints: Any = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            if out is None:
                out = q.new_empty((q.shape[0], q.shape[1], self.library.value_dim))
            torch.ops.kvx.step(self._order, self._number, layer, q, k, v, out, lse, sinks, hints)
            return out
        # The dispatcher would cost more than the launch.
        out = super().step(layer, q, k, v, out=out, lse=lse, sinks=sinks, hints=hints)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, k, v)):
            return _NoGradient.apply(out, q, k, v)
        return out

    def append(
        self, layer: int, k: Any, v: Any, *, q: Any = None, sinks: Any = None, hints: Any = None
    ) -> None:
        if torch.compiler.is_compiling():
            torch.ops.kvx.append(self._order, self._number, layer, k, v, q, sinks, hints)
        else:
            super().append(layer, k, v, q=q, sinks=sinks, hints=hints)


def _device_for(device: kvx.Device | torch.device | str) -> kvx.Device:
    name = str(device)
    if name == "cuda":
        name = f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
    return kvx.Device("vulkan:0" if name in ("cpu", "cpu:0") else name)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would silently leave attention out."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise kvx.UnsupportedError("kvx's attention has no gradient; train without the cache")


def _cache_numbered(number: int) -> Cache:
    cache = _caches.get(number)
    if cache is None:
        raise kvx.InvalidStateError(f"there is no cache number {number}; it may have been released")
    return cache


def _step(order: torch.Tensor, cache: int, layer: int, *tensors: torch.Tensor | None) -> None:
    _cache_numbered(cache)._launch(runtime.kvx_cache_step, layer, *tensors)


def _append(order: torch.Tensor, cache: int, layer: int, *tensors: torch.Tensor | None) -> None:
    k, v, q, sinks, hints = tensors
    kvx.Cache.append(_cache_numbered(cache), layer, k, v, q=q, sinks=sinks, hints=hints)


_HEAD = "Tensor(a!) order, SymInt cache, SymInt layer"
torch.library.custom_op(
    "kvx::step",
    _step,
    mutates_args=("order", "out", "lse"),
    schema=f"({_HEAD}, Tensor q, Tensor k, Tensor v, Tensor(b!) out, Tensor(c!)? lse, "
    "Tensor? sinks, Tensor? hints) -> ()",
)
torch.library.custom_op(
    "kvx::append",
    _append,
    mutates_args=("order",),
    schema=f"({_HEAD}, Tensor k, Tensor v, Tensor? q, Tensor? sinks, Tensor? hints) -> ()",
)

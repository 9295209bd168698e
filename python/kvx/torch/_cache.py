"""A cache whose steps are PyTorch custom ops, for torch.compile and its CUDA graphs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import weakref
from typing import Any

import torch
import torch._dynamo

import kvx
from kvx._abi import runtime
from kvx._allocator import Allocator
from kvx._device import on_collection
from kvx.torch._devices import device_for, home_of
from kvx.torch._gradient import without_gradient

# An op's arguments are tensors and numbers, so a cache goes by the number of its core.
_caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile would specialize on 0 and 1
_MOST_SPARE_CORES = 16


@dataclasses.dataclass(eq=False)
class _Core:
    """The runtime's cache, whose addresses a recorded CUDA graph holds.

    PyTorch keeps a graph for each number that it has seen. So a core that compiled code has used
    is emptied, not released, when its cache goes, and serves the next cache of its kind.
    """

    handle: int
    allocator: Allocator | None
    number: int
    order: torch.Tensor  # Every op claims to write it, so none is dropped, merged or moved.
    kind: object  # None if the core holds something of its caller's
    is_in_graph: bool = False


_spare_cores: list[_Core] = []


def _retire(core: _Core) -> None:
    """The collector calls this, on any thread, so it takes no lock."""
    if core.is_in_graph and core.kind is not None:
        runtime.kvx_cache_clear(core.handle)
        _spare_cores.append(core)
        if len(_spare_cores) <= _MOST_SPARE_CORES:
            return
        core = _spare_cores.pop(0)
    runtime.kvx_cache_release(core.handle)


def _take_spare(kind: object) -> _Core | None:
    if kind is None:
        return None
    # torch.compile leaves the cache that it traced in a reference cycle.
    if all(core.kind != kind for core in _spare_cores) and any(
        cache._core.is_in_graph and cache._core.kind == kind for cache in list(_caches.values())
    ):
        gc.collect()
    for core in list(_spare_cores):
        if core.kind == kind:
            with contextlib.suppress(ValueError):  # another thread was quicker
                _spare_cores.remove(core)
                return core
    return None


class Cache(kvx.Cache):
    """A `kvx.Cache` whose kernels can be traced, and whose pool is PyTorch's memory.

    `device` may also be PyTorch's: "cpu" means Vulkan. Call `plan` outside the compiled function.
    """

    def __init__(
        self,
        library: kvx.Library,
        device: kvx.Device | torch.device | str | None = None,
        **options: Any,
    ) -> None:
        chosen = library._first_device() if device is None else device_for(device)
        home = home_of(chosen)
        is_plain = options.get("allocator") is None and options.get("stream") is None
        kind = (library, library._handle, chosen.id, dict(options)) if is_plain else None
        if home.type == "cuda":
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=home)
            options.setdefault("allocator", allocate)
        super().__init__(library, chosen, **options)
        with torch.inference_mode(False):
            order = torch.zeros(1, device=home)
        torch._dynamo.mark_static_address(order, guard=False)
        self._is_unused = True
        self._release.detach()
        self._adopt(_Core(self._live(), self._allocator, next(_numbers), order, kind))

    def release(self) -> None:
        self._number = 0  # its own may pass to another cache
        super().release()

    def sequence(self) -> kvx.Sequence:
        self._choose_core()
        return super().sequence()

    def import_sequence(self, data: Any) -> kvx.Sequence:
        self._choose_core()
        return super().import_sequence(data)

    def _choose_core(self) -> None:
        # Not sooner, since in a loop the cache before this one lives until this one is made.
        if self._is_unused and self._handle and (spare := _take_spare(self._core.kind)):
            self._release()
            self._adopt(spare)
        self._is_unused = False

    def _adopt(self, core: _Core) -> None:
        self._core, self._handle, self._allocator = core, core.handle, core.allocator
        self._number, self._order = core.number, core.order
        self._release = on_collection(self, _retire, core)
        _caches[core.number] = self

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
                out = q.new_empty((q.shape[0], q.shape[1], v.shape[-1]))
            torch.ops.kvx.step(self._order, self._number, layer, q, k, v, out, lse, sinks, hints)
        else:  # The dispatcher would cost more than the launch.
            out = super().step(layer, q, k, v, out=out, lse=lse, sinks=sinks, hints=hints)
        return without_gradient(out, q, k, v)

    def attend(
        self,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        *,
        out: Any = None,
        lse: Any = None,
        sinks: Any = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            if out is None:
                out = q.new_empty((q.shape[0], q.shape[1], v.shape[-1]))
            torch.ops.kvx.attend(self._order, self._number, layer, q, k, v, out, lse, sinks)
        else:
            out = super().attend(layer, q, k, v, out=out, lse=lse, sinks=sinks)
        return without_gradient(out, q, k, v)

    def append(
        self, layer: int, k: Any, v: Any, *, q: Any = None, sinks: Any = None, hints: Any = None
    ) -> None:
        if torch.compiler.is_compiling():
            torch.ops.kvx.append(self._order, self._number, layer, k, v, q, sinks, hints)
        else:
            super().append(layer, k, v, q=q, sinks=sinks, hints=hints)


def _cache_numbered(number: int) -> Cache:
    cache = _caches.get(number)
    if cache is None:
        raise kvx.InvalidStateError(f"there is no cache number {number}; it may have been released")
    cache._core.is_in_graph = True
    return cache


def _step(order: torch.Tensor, cache: int, layer: int, *tensors: torch.Tensor | None) -> None:
    _cache_numbered(cache)._launch(runtime.kvx_cache_step, layer, *tensors)


def _attend(order: torch.Tensor, cache: int, layer: int, *tensors: torch.Tensor | None) -> None:
    q, k, v, out, lse, sinks = tensors
    kvx.Cache.attend(_cache_numbered(cache), layer, q, k, v, out=out, lse=lse, sinks=sinks)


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
    "kvx::attend",
    _attend,
    mutates_args=("order", "out", "lse"),
    schema=f"({_HEAD}, Tensor q, Tensor k, Tensor v, Tensor(b!) out, Tensor(c!)? lse, "
    "Tensor? sinks) -> ()",
)
torch.library.custom_op(
    "kvx::append",
    _append,
    mutates_args=("order",),
    schema=f"({_HEAD}, Tensor k, Tensor v, Tensor? q, Tensor? sinks, Tensor? hints) -> ()",
)

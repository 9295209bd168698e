"""CUDA graphs, and the checks that tell whether one may stand for a model's decode step.

A graph repeats the launches that it saw, on the same memory, and runs no Python. So the step must
ask the device for nothing, must launch the same work at every length, and must not have changed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvx

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
# In inference mode these come whole, and without the tags of what they call.
_WAITING = ("aten.is_nonzero.default", "aten.where.default", "aten.nonzero_numpy.default")
_STREAMS = 32  # that PyTorch deals out in turn, on each device
_SAMPLING_SECONDS = 1.0  # after a pass, in which its caller may still draw a token

lock = threading.RLock()  # held during a capture
_pass_ended: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()
_streams: dict[torch.cuda.Stream, weakref.ref[CudaGraph]] = {}  # each with its latest graph


def note_pass_begins() -> None:
    with lock:
        _pass_ended.pop(threading.current_thread(), None)


def note_pass_ends() -> None:
    with lock:
        _pass_ended[threading.current_thread()] = time.monotonic()


def others_may_sample() -> bool:
    """During a capture, PyTorch refuses random numbers to every other thread.

    A thread that is within a pass will wait for the lock before it samples.
    """
    since = time.monotonic() - _SAMPLING_SECONDS
    return any(thread.is_alive() and end > since for thread, end in _pass_ended.items())


class CudaGraph:
    @staticmethod
    def suits(device: torch.device, cache_device: kvx.Device) -> bool:
        return bool(device.type == "cuda" and str(device) == cache_device.id)

    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()

    def capture(self, run: Callable[[], Any]) -> Any:
        """Not through torch.cuda.graph, which first empties PyTorch's whole memory pool."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._take_stream()):
            pool = torch.cuda.graph_pool_handle()
            try:
                with _capturing(self._graph, pool):
                    return run()
            except Exception:
                # If the capture was invalidated, some versions of PyTorch never tell the allocator
                # that it is over. The others raise here, and 2.7 lacks the call.
                with contextlib.suppress(RuntimeError, AttributeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, pool)
                # It also leaves the random generator unusable, until another capture ends.
                with _capturing(torch.cuda.CUDAGraph(), None):
                    torch.zeros(1, device=self._device)
                raise

    def replay(self) -> None:
        self._graph.replay()

    def _take_stream(self) -> torch.cuda.Stream:
        """One that no other graph has: freeing a graph frees its stream's cuBLAS workspace."""
        used = [stream for stream in _streams if stream.device == self._device]
        for stream in (*used, *(torch.cuda.Stream(self._device) for _ in range(_STREAMS))):
            if stream not in _streams or _streams[stream]() is None:
                _streams[stream] = weakref.ref(self)
                return stream
        raise RuntimeError(f"other graphs have all {_STREAMS} of the GPU's streams")


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()  # since freeing another graph would spoil the capture
    try:
        with torch.inference_mode(False):  # the generator keeps the tensors that this makes
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if collects:
            gc.enable()


class Watch(TorchDispatchMode):
    """Notes a step's operations, with all that a graph would fix of each."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.calls: list[tuple[object, ...]] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        arguments = tree_leaves((args, kwargs))
        self.calls.append((op, *map(self._fixed_part, arguments)))
        if self.obstacle is None and self._involves_host(op, arguments, tree_leaves(result)):
            self.obstacle = f"the model's step passes data between the host and the GPU, in {op}"
        return result

    def _fixed_part(self, argument: object) -> object:
        if not isinstance(argument, torch.Tensor):
            return repr(argument)
        is_number = argument.ndim == 0 and argument.device != self._device
        return repr(argument.item()) if is_number else argument.shape

    def _involves_host(self, op: Any, arguments: list[Any], results: list[Any]) -> bool:
        given = [each for each in arguments if isinstance(each, torch.Tensor)]
        made = [each for each in results if isinstance(each, torch.Tensor)]
        if all(each.device != self._device for each in given + made):
            return False
        if any(each.device != self._device and each.ndim > 0 for each in given):
            return True
        if any(each.device != self._device for each in made) or str(op) in _WAITING:
            return True
        if op is torch.ops.aten.index.Tensor:
            return any(each.dtype == torch.bool for each in given[1:])
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return op is torch.ops.aten.lift_fresh.default or bool(tags & set(op.tags))


class Snapshot:
    """A decoder's modules, weights and settings. Comparing them takes no Python for each."""

    def __init__(self, decoder: Any) -> None:
        parts = list(decoder.modules())[1:]
        self.obstacle = _obstacle_among(decoder, parts)
        module_tables = vars(torch.nn.modules.module)
        # The decoder's own attributes are left out, since they could keep it alive.
        self._tables = [
            *(vars(part) for part in parts),
            *(table for part in (decoder, *parts) for table in _tables_of(part)),
            *(module_tables[f"_global{name}"] for name in _TABLES[3:]),
            *{id(m.config): vars(m.config) for m in decoder.modules() if _has_config(m)}.values(),
        ]
        self._copies = [copy.copy(table) for table in self._tables]
        self._tensors = [*decoder.parameters(), *decoder.buffers()]
        self._addresses = self._addresses_now()

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))

    def still_holds(self) -> bool:
        try:
            return self._tables == self._copies and self._addresses_now() == self._addresses
        except (RuntimeError, ValueError):  # an array was replaced, and has no plain equality
            return False


def _has_config(module: Any) -> bool:
    return hasattr(vars(module).get("config"), "to_dict")


def _tables_of(module: Any) -> list[Any]:
    """The attributes that may change in place, as PEFT's list of merged adapters does."""
    own = vars(module).items()
    return [
        x for name, x in own if isinstance(x, (dict, list, set)) and name not in _torchs_others()
    ]


@functools.cache
def _torchs_others() -> set[str]:
    return set(vars(torch.nn.Module())).difference(_TABLES)


def _obstacle_among(decoder: Any, parts: list[Any]) -> str | None:
    tables = vars(torch.nn.modules.module)
    hooks = [hook for name in _TABLES[3:] for hook in tables[f"_global{name}"].values()]
    hooks += [hook for part in parts for name in _TABLES[3:] for hook in vars(part)[name].values()]
    # transformers' own hooks only collect the outputs that a pass asks for.
    if not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        return "a module of the decoder has a forward hook, which a graph would skip"
    if any(part.training for part in parts):
        return "the model is in training mode"
    if any(getattr(vars(part).get("_hf_hook"), "offload", False) for part in parts):
        return "some of the model's weights are offloaded"
    if any(is_compiled(part) for part in (decoder, *parts)):
        return "part of the model is under torch.compile"
    return None


def is_compiled(module: Any) -> bool:
    forward = vars(module).get("forward")
    return hasattr(forward, "_torchdynamo_orig_callable") or module._compiled_call_impl is not None

"""Replays a model's decode step from a CUDA graph, since Python is slower than the GPU.

A graph stands for the decoder's `forward` alone. The plan, the head and all of `generate` run as
usual around it. A kind of step first runs eagerly, and is watched at two lengths. It is captured if
those two agree.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import kvx
from kvx.hf import _capture, _hooks

if TYPE_CHECKING:
    from kvx.hf._passes import Passes

MOST_GRAPHS = 8  # for each model
_MOST_TRIES = 3  # to see a step, or a model, stay the same
_MOST_KINDS = 64
_COMPILED = "the model is under torch.compile"
_NO_MEMORY = "the GPU had no memory for a graph"
_CACHE, _FORWARD = object(), object()  # stand for a pass's own, among a graph's inputs and outputs


@dataclasses.dataclass(frozen=True)
class Stats(kvx.Stats):
    """A `kvx.Stats`, with how the cache's decode steps have run."""

    replayed_steps: int = 0  # from a CUDA graph
    eager_reason: str | None = None  # why the latest one was not; None if it was


@dataclasses.dataclass
class Pace:
    """How one cache and its forks have decoded."""

    is_allowed: bool
    replayed_steps: int = 0
    eager_reason: str | None = "no token has been decoded yet"
    shortages: int = 0  # captures that ran out of memory
    changes: int = 0  # steps in a row that found the model changed
    last_key: object = None


@dataclasses.dataclass
class _Kind:
    """What is known of steps with one set of arguments, on any cache."""

    is_safe: bool = False
    obstacle: str | None = None
    watched: tuple[int, object] | None = None  # the latest length, and the calls at it
    tries: int = 0


class _Graph:
    def __init__(self, cache: Passes, run: Callable[[list[Any]], Any], leaves: list[Any]) -> None:
        self.pool = weakref.ref(cache._batch.caches[0])
        given = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self._inputs = {index: leaf for index, leaf in enumerate(given) if torch.is_tensor(leaf)}
        self._graph = _capture.CudaGraph(cache._forward.device)
        try:
            outputs, self._structure = tree_flatten(self._graph.capture(lambda: run(given)))
            self._peaks = cache._forward.peaks
        finally:
            cache._forward.layers_done, cache._forward.peaks = 0, []  # nothing has run yet
        self._outputs: list[Any] = [_CACHE if leaf is cache else leaf for leaf in outputs]

    def replay(self, cache: Passes, leaves: list[Any]) -> Any:
        for index, tensor in self._inputs.items():
            tensor.copy_(leaves[index])
        self._graph.replay()
        cache._forward.layers_done, cache._forward.peaks = len(cache._decoder.order), self._peaks
        outputs = [
            cache if x is _CACHE else x.clone() if torch.is_tensor(x) else x for x in self._outputs
        ]
        return tree_unflatten(outputs, self._structure)


class _ModelGraphs:
    def __init__(self, decoder: Any) -> None:
        self.snapshot = _capture.Snapshot(decoder)
        self.kinds: dict[object, _Kind] = {}
        self._graphs: OrderedDict[object, _Graph] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, key: object) -> _Graph | None:
        with self._lock:
            for stale in [each for each, graph in self._graphs.items() if graph.pool() is None]:
                del self._graphs[stale]
            if key in self._graphs:
                self._graphs.move_to_end(key)
            return self._graphs.get(key)

    def add(self, key: object, graph: _Graph) -> None:
        with self._lock:
            self._graphs[key] = graph
            while len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)


def offer(cache: Passes, module: Any, inputs: dict[str, Any]) -> None:
    """Called as a decode step begins. Unless something rules a graph out, it takes the decoder."""
    decoder = cache._container()
    cache._pace.eager_reason = _obstacle_to_pass(cache, module, decoder, inputs)
    cache._forward.may_replay = cache._pace.eager_reason is None
    with _hooks.installing:
        own = vars(decoder)
        if not cache._forward.may_replay or isinstance(own.get("forward"), _Replaying):
            return
        # Under torch.compile, each new shim would be compiled anew.
        if _hooks.REPLAYING not in own or own[_hooks.REPLAYING].previous is not own.get("forward"):
            own[_hooks.REPLAYING] = _Replaying(decoder, "forward")
            own.pop(_hooks.GRAPHS, None)  # They captured the previous `forward`.
        own["forward"] = own[_hooks.REPLAYING]


def withdraw(cache: Passes) -> None:
    """Another thread's step then runs eagerly, unless it has already begun."""
    if cache._forward.may_replay:
        cache._forward.may_replay = False
        _hooks.remove_shim(cache._container(), "forward", lambda x: isinstance(x, _Replaying))


def _obstacle_to_pass(
    cache: Passes, module: Any, decoder: Any, inputs: dict[str, Any]
) -> str | None:
    forward, caches = cache._forward, cache._batch.caches
    if not cache._pace.is_allowed:
        return "the cache was made with cuda_graphs=False"
    if len(caches) > 1:
        return "the model's layers are on several devices"
    if not _capture.CudaGraph.suits(forward.device, caches[0].device):
        return "the model and the cache are not on one CUDA GPU"
    if forward.is_compiled or _capture.is_compiled(module) or _capture.is_compiled(decoder):
        return _COMPILED
    if module is decoder:
        return "the decoder was called directly, and not through the whole model"
    if torch.is_grad_enabled():
        return "gradients are enabled; use torch.no_grad()"
    if torch.is_autocast_enabled(forward.device.type):
        return "autocast is enabled"
    if inputs.get("position_ids") is None:
        return "the step was given no position_ids, so the model counts positions on the host"
    if forward.real is not None or forward.hints:
        return "the step has padding or hints"
    if cache._pace.changes >= _MOST_TRIES:
        return "the model's attributes or weights change at every step"
    if cache._pace.shortages >= _MOST_TRIES:
        return _NO_MEMORY
    return None


class _Replaying(_hooks.Shim):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, cache = self.module(), _hooks.cache_among(args, kwargs)
        # PyTorch 2.11 cannot trace the binding in `replaced`.
        forward = self.previous or functools.partial(type(module).forward, module)
        if cache is None or not cache._forward.may_replay:
            return forward(*args, **kwargs)
        # `offer` cannot see a compiled `forward` that the caller has wrapped in a plain function.
        if torch.compiler.is_compiling():
            cache._pace.eager_reason = _COMPILED
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))

        def run(given: list[Any]) -> Any:
            args, kwargs = tree_unflatten(given, structure)
            return forward(*args, **kwargs)

        return _Step(cache, run, leaves, structure).take(module)


class _Step:
    def __init__(
        self, cache: Any, run: Callable[[list[Any]], Any], leaves: list[Any], structure: object
    ) -> None:
        self._cache, self._pace = cache, cache._pace
        self._run, self._leaves, self._structure = run, leaves, structure

    def take(self, decoder: Any) -> Any:
        known = vars(decoder).get(_hooks.GRAPHS)
        if known is None or not known.snapshot.still_holds():
            known = vars(decoder)[_hooks.GRAPHS] = _ModelGraphs(decoder)
            self._pace.changes += 1
            return self._eagerly(known.snapshot.obstacle)
        self._pace.changes = 0
        if known.snapshot.obstacle:
            return self._eagerly(known.snapshot.obstacle)
        if (signature := self._signature()) is None:
            return self._eagerly("the decoder has an argument that a graph cannot hold")
        if len(known.kinds) > _MOST_KINDS:
            known.kinds.clear()
        kind = known.kinds.setdefault(signature, _Kind())
        if kind.obstacle:
            return self._eagerly(kind.obstacle)
        return self._from_graph(known, kind, signature) if kind.is_safe else self._watched(kind)

    def _eagerly(self, reason: str | None) -> Any:
        self._pace.eager_reason = reason or "a graph is captured only after a few steps"
        return self._run(self._leaves)

    def _signature(self) -> object:
        """All of the arguments that a graph fixes. None if one of them is of an unknown kind."""
        parts: list[object] = [self._structure, torch.is_inference_mode_enabled()]
        for leaf in self._leaves:
            if leaf is self._cache or leaf is self._cache._forward:
                parts.append(_CACHE if leaf is self._cache else _FORWARD)
            elif torch.is_tensor(leaf) and leaf.device == self._cache._forward.device:
                parts.append((leaf.shape, leaf.dtype))
            elif leaf is None or isinstance(leaf, (bool, int, float, str)):
                parts.append(leaf)
            else:
                return None
        return repr(parts)

    def _watched(self, kind: _Kind) -> Any:
        cache = self._cache
        with _capture.Watch(cache._forward.device) as watch:
            output = self._eagerly(None)
        length = cache._batch.slots
        earlier, kind.watched = kind.watched, (length, watch.calls)
        is_plain = all(x is None or x is cache or torch.is_tensor(x) for x in tree_leaves(output))
        if watch.obstacle or not is_plain:
            kind.obstacle = watch.obstacle or "the decoder returns more than tensors"
        elif earlier is not None and earlier[0] != length:
            kind.is_safe, kind.tries = earlier[1] == watch.calls, kind.tries + 1
            if not kind.is_safe and kind.tries == _MOST_TRIES:
                kind.obstacle = "the model's Python does other work at each length"
        if kind.is_safe or kind.obstacle:
            kind.watched = None
        self._pace.eager_reason = kind.obstacle or self._pace.eager_reason
        return output

    def _from_graph(self, known: _ModelGraphs, kind: _Kind, signature: object) -> Any:
        cache, pace, pool = self._cache, self._pace, self._cache._batch.caches[0]
        key = (pool._number, pool.plan_graph(), signature, cache._states.addresses())
        # Beams give a hybrid new states at every step, for which a capture would not pay.
        is_steady, pace.last_key = key == pace.last_key, key
        graph = known.find(key)
        if graph is None and not is_steady:
            return self._eagerly("the step's kernels or recurrent states have just changed")
        if graph is None:
            reason = "another thread may be sampling, which a capture would break"
            try:
                with _capture.lock:
                    if not _capture.others_may_sample():
                        graph = _Graph(cache, self._run, self._leaves)
            except RuntimeError as error:
                reason = self._note_failure(kind, error.__context__ or error)
            if graph is None:
                return self._eagerly(reason)
            known.add(key, graph)
        pace.replayed_steps, pace.eager_reason = pace.replayed_steps + 1, None
        return graph.replay(cache, self._leaves)

    def _note_failure(self, kind: _Kind, error: BaseException) -> str:
        if isinstance(error, torch.OutOfMemoryError):
            # A graph has a pool of its own, and a capture cannot take what a prompt left cached.
            torch.cuda.empty_cache()
            self._pace.shortages += 1
            return _NO_MEMORY
        cause = str(error).partition("\n")[0]
        kind.obstacle = f"capturing the step failed: {cause}"
        return kind.obstacle

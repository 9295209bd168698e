"""A cache: the pool, the plan and the steps."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsIndex, TypeVar

import numpy as np

from kvx import _abi, _budget, _progress
from kvx._abi import check, runtime, unsigned
from kvx._allocator import Allocator
from kvx._arguments import Argument, Held, output_like
from kvx._device import Device, on_collection
from kvx._errors import InvalidArgumentError, InvalidStateError, OutOfMemoryError
from kvx._library import Library
from kvx._sequence import Sequence

_CacheType = TypeVar("_CacheType", bound="Cache")
# Steps of more tokens than this all take the same kernels.
_WIDEST_STEP = 16
# Up to this many tokens, a CPU's work in one layer is brief beside compiling a kernel.
_BRIEF_TOKENS = 256


@dataclass(frozen=True)
class Stats:
    """kvx_stats. From `step_bytes` on, they describe one layer under the latest plan."""

    sequences: int
    pages: int
    page_bytes: int
    ring_bytes: int
    ledger_bytes: int
    scratch_bytes: int
    reserved_bytes: int
    step_bytes: int
    tuning: str  # "exact", "nearest", "default" or "forced"
    schedule: str
    schedule_reason: str
    append_tuning: str
    append_schedule: str
    score_tuning: str
    score_schedule: str
    target: str  # whose kernels the cache runs, such as "sm_90" or "vulkan-packed"
    target_reason: str


class Cache:
    """Sequences in a pool of pages. It belongs to one thread at a time.

    Arrays on the cache's device are used in place; those on the host are copied there and back.
    The options are those of kvx_cache_options. `allocator(bytes)` returns a uint8 array on the
    device, which the cache holds for as long as it needs the memory.
    """

    def __init__(
        self,
        library: Library,
        device: Device | str | None = None,
        *,
        layers: range | None = None,
        kv_heads: int | None = None,
        max_drop: int = 16,
        max_bytes: int | None = None,
        slab_bytes: int | None = None,
        allocator: Callable[[int], Any] | None = None,
        schedule: str | None = None,
        blocks: int | None = None,
        splits: int | None = None,
        stream: int | None = None,
    ) -> None:
        if not isinstance(library, Library):
            raise InvalidArgumentError(f"library is {library!r}; make one with kvx.compile")
        self.library = library
        self.device = library._first_device() if device is None else Device(str(device))
        self.layers = range(library.layers) if layers is None else layers
        self._given_heads = kv_heads
        self.stream = stream  # a CUstream to use in place of PyTorch's current one
        if not isinstance(self.layers, range) or self.layers.step != 1:
            raise InvalidArgumentError(f"layers is {layers!r}, not a range with a step of 1")
        self._allocator = Allocator(allocator) if allocator else None
        options = _abi.CacheOptions(
            first_layer=unsigned("the first of layers", self.layers.start),
            layer_count=unsigned("the number of layers", len(self.layers), least=1),
            kv_heads=_optional("kv_heads", kv_heads),
            max_drop=unsigned("max_drop", max_drop, bits=31) or _abi.NO_DROP,
            max_bytes=_optional("max_bytes", max_bytes, bits=64),
            slab_bytes=_optional("slab_bytes", slab_bytes, bits=64),
            allocator=ctypes.pointer(self._allocator.struct) if self._allocator else None,
            schedule=None if schedule is None else schedule.encode(),
            blocks=_optional("blocks", blocks),
            splits=_optional("splits", splits),
        )
        # A GPU's driver compiles kernels as they are loaded.
        loading = not self.device.is_cpu and library._is_first_use(self.device.id, self.layers)
        activity = f"the driver is compiling {library.name} for {self.device.name}"
        with _progress.saying_if_slow(activity) if loading else nullcontext():
            self._handle: int | None = self._allocating(
                _abi.create, runtime.kvx_cache_create, library._handle, self.device._handle, options
            )
        self._release = on_collection(self, _release_cache, self._handle, self._allocator)
        self.cached_layers = tuple(n for n in library.cached_layers if n in self.layers)
        self.kv_heads = self._heads_of(self.cached_layers[0])
        self._abandoned: list[int] = []
        self._step = _abi.Step()
        self._planned_tokens: list[int] = []
        self._q, self._k, self._v, self._sinks, self._hints = (
            Argument(name, self.device) for name in ("q", "k", "v", "sinks", "hints")
        )
        self._out, self._lse = (Argument(name, self.device, True) for name in ("out", "lse"))
        self._amendments = {name: Argument(name, self.device) for name in ("hints", "keys")}

    def __repr__(self) -> str:
        return f"<kvx.Cache of {self.library.name} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kvx cache cannot be copied or pickled; fork its sequences")

    def __enter__(self: _CacheType) -> _CacheType:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        """Waits for the cache's work and frees it, sequences included. So does collecting it."""
        self._handle = None
        self._release()

    def sequence(self) -> Sequence:
        """A new, empty sequence."""
        return Sequence(self, _abi.create(runtime.kvx_sequence_create, self._tidy()))

    def import_sequence(self, data: Any) -> Sequence:
        """A sequence from what `Sequence.export` gave, as an array or as bytes.

        This cache must have that sequence's spec, layers, KV heads and `max_drop`.
        """
        try:
            packed = np.frombuffer(data, np.uint8)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"data is not an exported sequence: {error}") from None
        call, where = runtime.kvx_sequence_import, (packed.ctypes.data, packed.size)
        handle = self._allocating(_abi.create, call, self._tidy(), *where, self._stream())
        sequence = Sequence(self, handle)
        if self.library.policy:
            check(runtime.kvx_sequence_get_budget(handle, budget := _abi.Budget()))
            sequence._budget = _budget.from_struct(budget)
        return sequence

    def plan(
        self,
        sequences: Iterable[Sequence],
        tokens: SupportsIndex | Iterable[SupportsIndex] = 1,
        *,
        steps: int = 1,
        append_only: bool = False,
    ) -> None:
        """Says how many tokens each sequence gets in each of the next `steps`, and reserves pages.

        Every layer then takes that many steps or appends. Call it outside graph capture.
        """
        members = list(sequences)  # alive until the call returns
        handles = [_handle_of(sequence) for sequence in members]
        if isinstance(tokens, Iterable):
            counts = [unsigned("tokens", count) for count in tokens]
        else:
            counts = [unsigned("tokens", tokens)] * len(handles)
        if len(counts) != len(handles):
            raise InvalidArgumentError(f"{len(counts)} tokens given for {len(handles)} sequences")
        plan = _abi.Plan(
            count=len(handles),
            sequences=(ctypes.c_void_p * len(handles))(*handles),
            tokens=(ctypes.c_uint32 * len(counts))(*counts),
            steps=unsigned("steps", steps, least=1),
            append_only=bool(append_only),
        )
        self._allocating(lambda: check(runtime.kvx_cache_plan(self._tidy(), plan, self._stream())))
        self._planned_tokens = counts

    def plan_graph(self) -> int:
        """Says that the planned steps will be captured or replayed, and returns a key.

        A CUDA graph that is captured now serves the plans that give the same key. It does not pin
        the cache's schedules.
        """
        check(runtime.kvx_cache_plan_graph(self._live(), key := ctypes.c_uint64()))
        return key.value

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
        """Attends, stores and flushes. Returns `out`, [rows, q_heads, value_dim].

        q, k and v are [rows, heads, dim], with the planned tokens one sequence after another.
        `lse`, f32 [rows, q_heads], receives the log-sum-exp of the logits. `sinks` is f32
        [q_heads], for a model that has them; `hints` is f32 [rows] or [rows, kv_heads], for a
        policy that reads them.
        """
        if out is None:
            out = output_like(q, self.library, layer, self.device, self._stream())
        self._launch(runtime.kvx_cache_step, layer, q, k, v, out, lse, sinks, hints)
        return out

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
        """Attends as the layer's next step will, but stores nothing, and does not count as a step.

        Layers that share a cache all give its layer's number, `k` and `v`. The last takes the step.
        """
        if out is None:
            out = output_like(q, self.library, layer, self.device, self._stream())
        self._launch(runtime.kvx_cache_attend, layer, q, k, v, out, lse, sinks, None)
        return out

    def append(
        self, layer: int, k: Any, v: Any, *, q: Any = None, sinks: Any = None, hints: Any = None
    ) -> None:
        """Stores tokens whose attention the caller computes.

        It takes `q`, and the model's `sinks`, where `library.append_needs_q`.
        """
        self._launch(runtime.kvx_cache_append, layer, q, k, v, None, None, sinks, hints)

    def wait(self) -> None:
        """Waits for the work on the cache's stream."""
        self.device.wait(self.stream)

    def stats(self, layer: int | None = None) -> Stats:
        """The memory in use, and the schedule of a layer; by default, of the first."""
        stats = _abi.Stats()
        check(runtime.kvx_cache_get_stats(self._tidy(), self._layer(layer), stats))
        return Stats(
            stats.sequences,
            stats.pages,
            stats.page_bytes,
            stats.ring_bytes,
            stats.ledger_bytes,
            stats.scratch_bytes,
            stats.reserved_bytes,
            stats.step_bytes,
            _abi.TUNINGS[stats.tuning],
            stats.schedule.decode(),
            stats.schedule_reason.decode(errors="replace"),
            _abi.TUNINGS[stats.append_tuning],
            stats.append_schedule.decode(),
            _abi.TUNINGS[stats.score_tuning],
            stats.score_schedule.decode(),
            (stats.target or b"").decode(),
            (stats.target_reason or b"").decode(errors="replace"),
        )

    def _launch(
        self,
        call: Any,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        sinks: Any,
        hints: Any,
    ) -> None:
        handle, stream, step = self._live(), self._stream(), self._step
        held: Held = []
        step.layer = unsigned("layer", layer)
        step.q = self._q.bind(q, stream, held)
        step.k = self._k.bind(k, stream, held)
        step.v = self._v.bind(v, stream, held)
        step.out = self._out.bind(out, stream, held)
        step.lse = self._lse.bind(lse, stream, held)
        step.sinks = self._sinks.bind(sinks, stream, held)
        step.hints = self._hints.bind(hints, stream, held)
        if self.device.is_cpu:
            kernel = "append" if out is None else "step"
            self._run_on_cpu(kernel, step.layer, self._planned_tokens, call, handle, step, stream)
        else:
            check(call(handle, step, stream))
        for argument, view in held:
            argument.finish(view, stream)

    def _run_on_cpu(
        self, kernel: str, layer: int, tokens: list[int], call: Any, *arguments: object
    ) -> None:
        """lavapipe compiles a kernel when it first runs, so a first run is watched to its end."""
        library, width = self.library, min(max(tokens, default=0), _WIDEST_STEP + 1)
        # Otherwise a long run may be only the work itself.
        is_telling = library._is_newly_compiled or sum(tokens) <= _BRIEF_TOKENS
        if not (is_telling and library._is_first_use(self.device.id, kernel, layer, width)):
            check(call(*arguments))
            return
        activity = f"compiling {library.name}'s {kernel} kernel of layer {layer} for the CPU"
        with _progress.saying_if_slow(activity):
            check(call(*arguments))
            self.wait()

    def _layer(self, layer: int | None) -> int:
        return self.cached_layers[0] if layer is None else unsigned("layer", layer)

    def _heads_of(self, layer: int) -> int:
        return self._given_heads or self.library.layer(layer).kv_heads

    def _stream(self) -> int | None:
        return self.device.current_stream() if self.stream is None else self.stream

    def _live(self) -> int:
        if self._handle is None:
            raise InvalidStateError("the cache has been released")
        return self._handle

    def _tidy(self) -> int:
        """Releases the sequences that were collected, and returns the cache's handle."""
        handle = self._live()
        while self._abandoned:
            runtime.kvx_sequence_release(self._abandoned.pop())
        return handle

    def _allocating(self, call: Callable[..., Any], *arguments: object) -> Any:
        """Adds the reason of the caller's allocator to the error of a call that it failed."""
        refusals = self._allocator.refusals if self._allocator else []
        refusals.clear()
        try:
            return call(*arguments)
        except OutOfMemoryError as error:
            raise OutOfMemoryError("; ".join([str(error), *refusals])) from None


def _handle_of(sequence: Sequence) -> int:
    if not isinstance(sequence, Sequence):
        raise InvalidArgumentError(f"sequences holds an object of type {type(sequence).__name__}")
    return sequence._live()


def _optional(name: str, value: int | None, bits: int = 32) -> int:
    return 0 if value is None else unsigned(name, value, least=1, bits=bits)


def _release_cache(handle: int, _allocator: Allocator | None) -> None:
    """Takes the allocator so that its callbacks outlive the cache."""
    runtime.kvx_cache_release(handle)

"""Attention on an engine's own pool of blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kvx import _abi, _dlpack
from kvx._abi import check, runtime, unsigned
from kvx._arguments import Argument, Held, SharedArgument, output_like, view_of
from kvx._device import Device, on_collection
from kvx._errors import InvalidArgumentError, InvalidStateError
from kvx._library import Library
from kvx._sequence import Contents


class Pool(NamedTuple):
    """One layer's memory, as in kvx_paged_pool."""

    blocks: Any  # u8 [blocks, kv_heads, units * unit_bytes]
    block_table: Any  # i32 [requests, width]
    tail: Any = None  # u8 [blocks, kv_heads, rows * tail_row_bytes]
    tail_table: Any = None  # i32 [requests, width]


@dataclass(frozen=True)
class PagedPlan:
    """The kernels that a batch takes."""

    schedule: str
    long_schedule: str | None  # of steps longer than a draft, if they have a launch of their own
    tuning: str


class PagedAttention:
    """The layers of one class, on memory that the caller owns. It belongs to one thread at a time.

    The options are those of kvx_paged_options. It holds a workspace, in which it keeps the latest
    plan and nothing else. `allocator(bytes)` returns that as a uint8 array on the device.
    """

    def __init__(
        self,
        library: Library,
        device: Device | str | None = None,
        *,
        max_requests: int,
        max_rows: int,
        layer: int = 0,
        max_draft: int = 0,
        kv_heads: int | None = None,
        schedule: str | None = None,
        blocks: int | None = None,
        has_null_block: bool = False,
        allocator: Any = None,
        stream: int | None = None,
    ) -> None:
        if not isinstance(library, Library):
            raise InvalidArgumentError(f"library is {library!r}; make one with kvx.compile")
        self.library = library
        self.layout = library.paged_layout(layer)
        self.device = library._first_device() if device is None else Device(str(device))
        self._heads = library.layer(layer)
        self.kv_heads = self._heads.kv_heads if kv_heads is None else kv_heads
        self.stream = stream  # a CUstream to use in place of PyTorch's current one
        options = _abi.PagedOptions(
            layer=layer,
            kv_heads=unsigned("kv_heads", self.kv_heads, least=1),
            max_requests=unsigned("max_requests", max_requests),
            max_rows=unsigned("max_rows", max_rows),
            max_draft=unsigned("max_draft", max_draft),
            blocks=0 if blocks is None else unsigned("blocks", blocks, least=1),
            has_null_block=bool(has_null_block),
            schedule=None if schedule is None else schedule.encode(),
        )
        create = runtime.kvx_paged_create
        self._handle = _abi.create(create, library._handle, self.device._handle, options)
        on_collection(self, runtime.kvx_paged_release, self._handle)
        size = runtime.kvx_paged_workspace_bytes(self._handle)
        self._workspace = allocator(size) if allocator else self.device.empty([size], "u8")
        if view_of(self._workspace, "the workspace", None).place == _dlpack.HOST:
            raise InvalidArgumentError(f"allocator gave host memory, not memory of {self.device}")

        self._work: _abi.PagedWork | None = None
        self._pool, self._step = _abi.PagedPool(), _abi.Step()
        read = ("query_start", "seq_lens", "workspace", "block_table", "tail_table", "q", "k", "v")
        self._arguments = {name: Argument(name, self.device) for name in (*read, "sinks")}
        for name in ("blocks", "tail"):
            self._arguments[name] = SharedArgument(name, self.device)
        for name in ("out", "lse", "keys", "values"):
            self._arguments[name] = Argument(name, self.device, written=True)

    def __repr__(self) -> str:
        return f"<kvx.PagedAttention of {self.library.name} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kvx.PagedAttention cannot be copied or pickled; make another")

    def plan(
        self, query_start: Any, seq_lens: Any, rows: int, *, longest_step: int = 1, context: int = 0
    ) -> None:
        """Divides a step's work, once for all the layers. A graph must hold it beside their steps.

        Request i has the rows from query_start[i] to query_start[i + 1], which are the last of its
        seq_lens[i] tokens. `rows` is at least their total. The rest only chooses among kernels.
        """
        batch = _abi.PagedBatch(
            rows=unsigned("rows", rows),
            longest_step=unsigned("longest_step", longest_step),
            context=unsigned("context", context),
        )
        stream, work = self._stream(), _abi.PagedWork()
        arrays = {"query_start": query_start, "seq_lens": seq_lens, "workspace": self._workspace}
        held = self._bind(batch, arrays, stream)
        check(runtime.kvx_paged_plan(self._handle, batch, stream, work))
        self._work = work
        _finish(held, stream)

    @property
    def latest_plan(self) -> PagedPlan:
        work = self._planned()
        long_schedule = work.long_schedule.decode() if work.long_schedule else None
        return PagedPlan(work.schedule.decode(), long_schedule, _abi.TUNINGS[work.tuning])

    def step(
        self,
        layer: int,
        pool: Pool,
        q: Any,
        k: Any,
        v: Any,
        *,
        out: Any = None,
        lse: Any = None,
        sinks: Any = None,
        first: bool = True,
        last: bool = True,
    ) -> Any:
        """Writes the tokens to the pool, and attends. The arrays are those of `Cache.step`.

        Where several layers read one layer's pool, each gives that layer's number, `k` and `v`,
        and says whether it is the `first` of them, and whether the `last`.
        """
        work, stream = self._planned(), self._stream()
        if out is None:
            out = output_like(q, self.library, layer, self.device, stream)
        self._step.layer = unsigned("layer", layer)
        arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "sinks": sinks}
        held = self._bind(self._step, arrays, stream)
        held += self._bind(self._pool, pool._asdict(), stream)
        if first:
            check(runtime.kvx_paged_write(self._handle, work, self._pool, self._step, stream))
        attend = runtime.kvx_paged_attend if last else runtime.kvx_paged_attend_only
        check(attend(self._handle, work, self._pool, self._step, stream))
        _finish(held, stream)
        return out

    def read(self, pool: Pool, request: int, length: int, first: int = 0) -> Contents:
        """Decodes a request's tokens from `first` on, as its next step would see them."""
        wanted = _abi.PagedRange(
            request=unsigned("request", request),
            length=unsigned("length", length, bits=31),
            first=unsigned("first", first),
        )
        rows = (self.kv_heads, max(length - first, 0))
        keys = np.empty((*rows, self._heads.key_dim), np.float32)
        values = np.empty((*rows, self._heads.value_dim), np.float32)
        stream = self._stream()
        held = self._bind(wanted, {"keys": keys, "values": values}, stream)
        held += self._bind(self._pool, pool._asdict(), stream)
        check(runtime.kvx_paged_read(self._handle, self._pool, wanted, stream))
        _finish(held, stream)
        return Contents(
            keys, values, np.tile(np.arange(first, length, dtype=np.int32), (rows[0], 1))
        )

    def _bind(self, struct: object, arrays: dict[str, Any], stream: int | None) -> Held:
        held: Held = []
        for name, array in arrays.items():
            setattr(struct, name, self._arguments[name].bind(array, stream, held))
        return held

    def _planned(self) -> _abi.PagedWork:
        if self._work is None:
            raise InvalidStateError("nothing is planned; call plan before each step's first layer")
        return self._work

    def _stream(self) -> int | None:
        return self.device.current_stream() if self.stream is None else self.stream


def _finish(held: Held, stream: int | None) -> None:
    for argument, view in held:
        argument.finish(view, stream)

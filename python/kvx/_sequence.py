"""One request's tokens in a cache."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kvx import _abi, _budget
from kvx._abi import check, runtime, unsigned
from kvx._arguments import Argument, Held
from kvx._device import on_collection
from kvx._errors import InvalidStateError

if TYPE_CHECKING:
    from kvx._cache import Cache


@dataclass(frozen=True)
class Contents:
    """A layer's live tokens, decoded, oldest first. Spare rows hold zeros and position -1."""

    keys: Any = None  # f32 [kv_heads, rows, key_dim]
    values: Any = None  # f32 [kv_heads, rows, value_dim]
    positions: Any = None  # i32 [kv_heads, rows]
    scores: Any = None  # f32 [kv_heads, rows], under a policy that keeps a signal


class Sequence:
    """The tokens of one request, in every layer of a cache. `Cache.sequence` makes one."""

    def __init__(self, cache: Cache, handle: int) -> None:
        self.cache = cache
        self._handle = handle
        self._budget = cache.library.budget
        # A collection can come on any thread, even in the middle of a call, so it only takes note.
        self._abandon = on_collection(self, cache._abandoned.append, handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kvx sequence cannot be copied or pickled; fork it, or export it")

    @property
    def length(self) -> int:
        """Tokens seen, counting those that are planned."""
        length: int = runtime.kvx_sequence_length(self._live())
        return length

    @property
    def budget(self) -> _budget.Budget | None:
        """None without an eviction policy."""
        return self._budget

    def set_budget(self, **changes: float | None) -> None:
        """Changes fields of the `budget`, from the next plan on."""
        budget = _budget.changed(self._budget, changes)
        check(runtime.kvx_sequence_set_budget(self._live(), _budget.to_struct(budget)))
        self._budget = budget

    def set_prompt_length(self, tokens: int) -> None:
        """Tells a policy that the next `tokens` tokens are one prompt, with one choice."""
        check(runtime.kvx_sequence_set_prompt_length(self._live(), unsigned("tokens", tokens)))

    def rows(self, layer: int | None = None) -> int:
        """How many rows are sure to hold the live tokens of any of a layer's heads."""
        rows = ctypes.c_uint32()
        check(runtime.kvx_sequence_get_rows(self._live(), self.cache._layer(layer), rows))
        return rows.value

    def fork(self) -> Sequence:
        """A copy, which shares pages with this one until either writes to them."""
        cache = self.cache
        cache._tidy()
        fork = runtime.kvx_sequence_fork
        child = Sequence(cache, cache._allocating(_abi.create, fork, self._live(), cache._stream()))
        child._budget = self._budget
        return child

    def drop(self, tokens: int) -> None:
        """Removes the newest tokens exactly, down to `max_drop` below the greatest length."""
        count = unsigned("tokens", tokens)
        check(runtime.kvx_sequence_drop(self._live(), count, self.cache._stream()))

    def rewind(self, tokens: int) -> None:
        """Removes any number of the newest tokens, exactly where `drop` could.

        Otherwise the last group that is left may be quantized once more.
        """
        count = unsigned("tokens", tokens)
        check(runtime.kvx_sequence_rewind(self._live(), count, self.cache._stream()))

    def export(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """The packed bytes, in host memory. `Cache.import_sequence` takes them, on any device."""
        handle, stream, size = self._live(), self.cache._stream(), ctypes.c_size_t()
        check(runtime.kvx_sequence_export(handle, None, 0, stream, size))
        data = np.empty(size.value, np.uint8)
        check(runtime.kvx_sequence_export(handle, data.ctypes.data, data.size, stream, size))
        return data

    def set_hints(self, layer: int, hints: Any) -> None:
        """Replaces the hints of a layer's tokens: f32 [length] or [length, kv_heads]."""
        self._amend(runtime.kvx_sequence_set_hints, layer, "hints", hints)

    def evict(self) -> None:
        """Has the policy cut the sequence to its budget now, and not only when that is next due."""
        handle, stream = self._live(), self.cache._stream()
        self.cache._tidy()
        self.cache._allocating(lambda: check(runtime.kvx_sequence_evict(handle, stream)))

    def set_first_keys(self, layer: int, keys: Any) -> None:
        """Under a policy, replaces the keys of the exact first tokens: [tokens, kv_heads, dim]."""
        self._amend(runtime.kvx_sequence_set_first_keys, layer, "keys", keys)

    def _amend(self, call: Any, layer: int, name: str, array: Any) -> None:
        stream = self.cache._stream()
        held: Held = []
        tensor = self.cache._amendments[name].bind(array, stream, held)
        check(call(self._live(), unsigned("layer", layer), tensor, stream))

    def read(
        self, layer: int | None = None, *, into: Contents | None = None, signal: str | None = None
    ) -> Contents:
        """Decodes a layer into new NumPy arrays, or into those of `into` that are not None.

        `signal` says which of `library.signals` the scores are; by default, the first.
        """
        cache = self.cache
        read = _abi.Read(
            layer=cache._layer(layer), signal=None if signal is None else signal.encode()
        )
        handle, stream = self._live(), cache._stream()
        if into is None:
            count, library = self.rows(layer), cache.library
            info, rows = library.layer(read.layer), (cache._heads_of(read.layer), count)
            into = Contents(
                np.empty((*rows, info.key_dim), np.float32),
                np.empty((*rows, info.value_dim), np.float32),
                np.empty(rows, np.int32),
                np.empty(rows, np.float32) if library.signals or signal else None,
            )
        held: Held = []
        arguments = {name: Argument(name, cache.device, True) for name in vars(into)}
        for name, argument in arguments.items():
            setattr(read, name, argument.bind(getattr(into, name), stream, held))
        if cache.device.is_cpu:
            call = runtime.kvx_sequence_read
            cache._run_on_cpu("read", read.layer, [], call, handle, read, stream)
        else:
            check(runtime.kvx_sequence_read(handle, read, stream))
        for argument, view in held:
            argument.finish(view, stream)
        return into

    def release(self) -> None:
        """Gives the sequence's pages back to the pool. So does collecting it."""
        self._abandon()
        if self.cache._handle is not None:
            self.cache._tidy()

    def _live(self) -> int:
        self.cache._live()
        if not self._abandon.alive:
            raise InvalidStateError("the sequence has been released")
        return self._handle

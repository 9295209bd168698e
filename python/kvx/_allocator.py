"""A kvx_allocator over a Python function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kvx import _abi, _dlpack
from kvx._arguments import view_of
from kvx._errors import InvalidArgumentError


class Allocator:
    """Holds each array that `allocate(bytes)` returns until the runtime frees its memory."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        held: dict[int, object] = {}
        refusals: list[str] = []

        def take(_user: object, size: int) -> int | None:
            try:
                view = view_of(allocate(size), "its array", None)
                _check(view, size)
            except BaseException as error:  # none can pass through C
                refusals[:] = [f"{type(error).__name__}: {error}"]
                return None
            held[view.address] = view.owner
            return view.address

        def give_back(_user: object, address: int, _size: int) -> None:
            del held[address]

        self.refusals = refusals  # the latest, if any
        self.struct = _abi.Allocator(allocate=_abi.Allocate(take), free=_abi.Free(give_back))


def _check(view: _dlpack.View, size: int) -> None:
    if view.place == _dlpack.HOST:
        raise InvalidArgumentError("its array is on the host")
    if view.dtype != "u8" or math.prod(view.shape) < size or view.strides != (1,):
        raise InvalidArgumentError(f"its array is not {size} contiguous uint8 in one dimension")

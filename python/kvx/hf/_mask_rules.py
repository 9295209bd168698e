"""Finds a layer's sliding window or its chunks, by asking the rule of its mask about far tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kvx.hf._errors import NotServableError

MaskRule = Callable[..., torch.Tensor]  # transformers' (batch, head, query, key) -> is visible

_FAR = 1 << 30  # a position that no sequence passes


class _LikeTheLastToken(torch.overrides.TorchFunctionMode):
    """A rule may look up which image a token is of, in a table that ends with the trial's text."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, places = args
            args = table, tuple(min(at, size - 1) for at, size in zip(places, table.shape))
        return func(*args, **(kwargs or {}))


def window_and_chunk_of(rule: MaskRule) -> tuple[int | None, int | None]:
    def sees(query: int, key: int) -> bool:
        places = torch.tensor([0, 0, query, key], device="cpu").unbind()
        with _LikeTheLastToken():
            return bool(rule(*places))

    def tokens_seen_by(query: int) -> int:
        hidden, visible = -1, query
        while visible - hidden > 1:
            middle = (hidden + visible) // 2
            hidden, visible = (hidden, middle) if sees(query, middle) else (middle, visible)
        return query - hidden

    if sees(0, 1):
        raise NotServableError("attends in both directions, not causally")
    seen = tokens_seen_by(_FAR)
    if seen > _FAR:
        return None, None
    if seen == tokens_seen_by(_FAR + 1):
        return seen, None
    start = _FAR + 1 - seen
    chunk = tokens_seen_by(start - 1)
    if start % chunk != 0 or tokens_seen_by(start + chunk) != 1:
        raise NotServableError("has a mask of its own kind")
    return None, chunk

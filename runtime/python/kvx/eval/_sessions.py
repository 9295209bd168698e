"""A model with one cache, to feed tokens to."""

from __future__ import annotations

from typing import Any, Protocol

import torch
import transformers

import kvx


class Session(Protocol):
    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        """Takes one step of [batch, tokens], and gives the last token's logits, [batch, vocab]."""

    @property
    def nbytes(self) -> int:
        """All that the cache holds now, for the whole batch."""

    def read(self, layer: int) -> kvx.Contents | None:
        """The first sequence's tokens; None if the cache is exact, or has no such view."""


class CacheSession:
    """With any cache of transformers; by default, the standard one."""

    def __init__(self, model: Any, cache: Any = None) -> None:
        self.model = model
        self.cache = transformers.DynamicCache(config=model.config) if cache is None else cache

    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": ids.to(self.model.device), "past_key_values": self.cache}
        return self.model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1]

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)

    def read(self, layer: int) -> kvx.Contents | None:
        return None


class KvxSession(CacheSession):
    """With a `kvx.hf.Cache`."""

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes  # type: ignore[no-any-return]

    def read(self, layer: int) -> kvx.Contents | None:
        return self.cache.read(layer)  # type: ignore[no-any-return]

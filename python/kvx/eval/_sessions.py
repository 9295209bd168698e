"""A model with one cache, to feed tokens to."""

from __future__ import annotations

from typing import Any, Protocol

import torch
import transformers

import kvx
import kvx.hf
from kvx.hf._model import cache_keyword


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
        self._keyword = cache_keyword(model)

    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": ids.to(self.model.device), self._keyword: self.cache}
        return self.model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1]

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)

    def read(self, layer: int) -> kvx.Contents | None:
        return None


class MeteredCache(kvx.hf.Cache):
    """Knows its peak, which under a policy comes within a pass."""

    peak_bytes = 0

    def wait(self) -> None:
        """For the last step's eviction, whose freed pages count in `nbytes` until then."""
        for cache in self._batch.caches:
            cache.wait()

    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        super()._begin(module, inputs)  # reserves all that the pass may need
        self.peak_bytes = max(self.peak_bytes, self.nbytes)


class KvxSession(CacheSession):
    """With a `MeteredCache`."""

    @property
    def nbytes(self) -> int:
        self.cache.wait()
        return self.cache.nbytes  # type: ignore[no-any-return]

    def read(self, layer: int) -> kvx.Contents | None:
        return self.cache.read(layer)  # type: ignore[no-any-return]

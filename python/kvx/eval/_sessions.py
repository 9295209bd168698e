"""A model with one cache, to feed tokens to."""

from __future__ import annotations

from typing import Any, Protocol

import torch
import transformers

import kvx
import kvx.hf
from kvx.eval import _one_pass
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
        self.scores_at_once = cache is None
        self._keyword = cache_keyword(model)

    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        return self._logits(ids, 1)[:, -1]

    def feed_at_once(self, ids: torch.Tensor) -> torch.Tensor:
        """Every token's logits, as if each were fed alone. It needs `scores_at_once`."""
        return self._logits(ids, ids.shape[1])

    def _logits(self, ids: torch.Tensor, count: int) -> torch.Tensor:
        inputs = {"input_ids": ids.to(self.model.device), self._keyword: self.cache}
        return self.model(**inputs, use_cache=True, logits_to_keep=count).logits[:, -count:]

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.tensors().values())

    def tensors(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """The keys and values of each layer of a standard cache that has any."""
        return {
            number: (layer.keys, layer.values)
            for number, layer in enumerate(self.cache.layers)
            if getattr(layer, "keys", None) is not None
        }

    def read(self, layer: int) -> kvx.Contents | None:
        return None


class MeteredCache(kvx.hf.Cache):
    """Knows its peak, which under a policy comes within a pass."""

    peak_bytes = 0
    _layer_type = _one_pass.OnePassLayer

    def wait(self) -> None:
        """For the last step's eviction, whose freed pages count in `nbytes` until then."""
        for cache in self._batch.caches:
            cache.wait()

    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        super()._begin(module, inputs)  # reserves all that the pass may need
        self.peak_bytes = max(self.peak_bytes, self.nbytes)


class KvxSession(CacheSession):
    """With a `MeteredCache`."""

    def __init__(self, model: Any, cache: MeteredCache) -> None:
        super().__init__(model, cache)
        self.scores_at_once = _one_pass.suits(model, cache.library)

    def feed_at_once(self, ids: torch.Tensor) -> torch.Tensor:
        for layer in self.cache._layers:
            layer.scores = True
        try:
            return super().feed_at_once(ids)
        finally:
            for layer in self.cache._layers:
                layer.scores = False

    @property
    def nbytes(self) -> int:
        self.cache.wait()
        return self.cache.nbytes  # type: ignore[no-any-return]

    def read(self, layer: int) -> kvx.Contents | None:
        return self.cache.read(layer)  # type: ignore[no-any-return]

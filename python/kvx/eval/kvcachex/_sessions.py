"""The modes `no_cache` and `kvcachex`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import kvx
from kvx.eval._sessions import KvxSession
from kvx.eval.kvcachex import _scheduler
from kvx.eval.kvcachex._cache import Cache
from kvx.eval.kvcachex._config import Config
from kvx.eval.kvcachex._hint import Hint, TokenFeatures


class UncachedSession:
    """Runs the whole text again at every step."""

    nbytes = 0

    def __init__(self, model: Any) -> None:
        self._model = model
        self._text: list[torch.Tensor] = []

    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        self._text.append(ids.to(self._model.device))
        text = torch.cat(self._text, dim=1)
        return self._model(input_ids=text, use_cache=False, logits_to_keep=1).logits[:, -1]

    def read(self, layer: int) -> None:
        return None


@dataclass(frozen=True)
class Scheme:
    """What all the compressed sessions of a run share."""

    config: Config
    library: kvx.Library
    hint: Hint | None
    embedding_norms: np.ndarray


@dataclass
class Trace:
    """What happened in a compressed session, for the log."""

    decisions: list[_scheduler.Decision]
    live_tokens: list[int]  # after each step
    rebuilds: int = 0  # by clustering or low rank
    peak_cache_bytes: int = 0  # within a step
    peak_memory_bytes: int = 0


class CompressedSession(KvxSession):
    cache: Cache

    def __init__(self, model: Any, scheme: Scheme, prompt_tokens: int) -> None:
        super().__init__(model, Cache(model, scheme.library))
        self.scores_at_once = False  # the scheduler acts between steps
        self._config, self._hint = scheme.config, scheme.hint
        self._features = TokenFeatures(scheme.embedding_norms)
        self._scheduler = _scheduler.Scheduler(scheme.config, prompt_tokens)
        self._applied_budget: int | None = None
        self.trace = Trace(self._scheduler.history, [])

    def feed(self, ids: torch.Tensor) -> torch.Tensor:
        began = time.perf_counter()
        config, cache, trace = self._config, self.cache, self.trace
        step = len(trace.live_tokens)
        if cache.library.policy and self._applied_budget != self._scheduler.budget:
            cache.set_budget(**self._scheduler.parts())
            self._applied_budget = self._scheduler.budget
        if self._hint:
            terms = self._hint.terms(self._features.of_next(ids[0].tolist()))
            cache.set_hints(torch.from_numpy(terms)[None])
        interval = "scheduler.compression_interval"
        may_rebuild = config.uses(interval) and step % config[interval] == 0
        if may_rebuild:
            cache.keep_queries(config["eviction.prefill_observation_window"] or ids.shape[1])

        logits = super().feed(ids)
        trace.peak_cache_bytes = cache.peak_bytes
        if may_rebuild:
            self._rebuild_if_long()
            cache.keep_queries(0)
        cache.wait()
        trace.live_tokens.append(cache.live_tokens)

        memory = _scheduler.memory_used(self.model.device)
        trace.peak_memory_bytes = max(trace.peak_memory_bytes, memory)
        self._scheduler.observe(memory, (time.perf_counter() - began) * 1000 / ids.shape[1])
        return logits

    def _rebuild_if_long(self) -> None:
        config, cache = self._config, self.cache
        live = cache.live_tokens
        if config.uses("compression.low_rank_ratio"):
            if live >= config["compression.min_seq_for_low_rank"] and not cache.is_projected:
                cache.project(config["compression.low_rank_ratio"])
                self.trace.rebuilds += 1
        elif live >= config["compression.min_seq_for_clustering"]:
            fraction = config["compression.cluster_prefix_fraction"]
            cache.cluster(fraction, config["compression.cluster_ratio"], config["runtime.seed"])
            self.trace.rebuilds += cache.live_tokens < live

"""A cache for one sequence that can read itself out, and start again from fewer numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import kvx
import kvx.torch
from kvx.eval._sessions import MeteredCache
from kvx.eval.kvcachex import _clustering, _low_rank
from kvx.eval.kvcachex._low_rank import Projection
from kvx.hf._batch import Batch
from kvx.hf._layer import Layer


class _Layer(Layer):
    projection: Projection | None = None
    # A new stream has no signals, so the last queries of the step before score it as a prompt.
    wanted_queries = 0
    queries: torch.Tensor | None = None  # [heads, tokens, dim]
    sinks: torch.Tensor | None = None

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, asked: Mapping[str, Any]
    ) -> torch.Tensor | None:
        if self.wanted_queries:
            self.queries = q[0, :, -self.wanted_queries :].clone()
            self.sinks = asked.get("s_aux")
        if (basis := self.projection) is None:
            return super().attend(q, k, v, asked)
        narrow = (basis.of_keys(q), basis.of_keys(k), basis.of_values(v))
        out = super().attend(*narrow, asked)
        assert out is not None  # the first prompt came before the projection
        return basis.restore_values(out.transpose(1, 2)).transpose(1, 2).to(q.dtype).contiguous()


@dataclasses.dataclass
class _Tokens:
    """All that is live, on the host. Every head of every layer holds the same tokens."""

    keys: list[torch.Tensor]  # for each layer, [heads, tokens, dim]
    values: list[torch.Tensor]
    hints: torch.Tensor | None
    positions: np.ndarray


class Cache(MeteredCache):
    _layer_type = _Layer
    _layers: list[_Layer]

    def __init__(self, model: Any, library: kvx.Library) -> None:
        super().__init__(model, library, max_drop=0)
        self._home = model.device
        # The true positions of a new stream's first tokens. Later ones follow on from the last.
        self._origins = np.zeros(0, np.int32)
        self._skipped = 0

    @property
    def live_tokens(self) -> int:
        return self._batch.rows[0].sequences[0].rows()

    @property
    def is_projected(self) -> bool:
        return self._layers[0].projection is not None

    @property
    def nbytes(self) -> int:
        bases = sum(layer.projection.nbytes for layer in self._layers if layer.projection)
        return super().nbytes + bases + self._origins.nbytes

    def read(self, layer: int, row: int = 0, *, signal: str | None = None) -> kvx.Contents:
        """In the model's own channels. A cluster has the position of its oldest member."""
        held = super().read(layer, row, signal=signal)
        keys, values = held.keys, held.values
        if basis := self._layers[layer].projection:
            keys = basis.restore_keys(torch.from_numpy(keys)).numpy()
            values = basis.restore_values(torch.from_numpy(values)).numpy()
        positions = np.where(held.positions < 0, -1, held.positions + self._skipped)
        moved = (held.positions >= 0) & (held.positions < len(self._origins))
        positions[moved] = self._origins[held.positions[moved]]
        return kvx.Contents(keys, values, positions, held.scores)

    def keep_queries(self, count: int) -> None:
        """From now on a pass leaves its last queries behind, for `cluster` or `project`."""
        for layer in self._layers:
            layer.wanted_queries = count if self.library.append_needs_q else 0
            layer.queries = None

    def cluster(self, fraction: float, ratio: float, seed: int) -> None:
        prefix, clusters = _clustering.sizes(self.live_tokens, fraction, ratio)
        if clusters == prefix:
            return
        held = self._read_all()
        labels = _clustering.assign(held.keys + held.values, prefix, clusters, seed)
        alone = labels.max() + 1 + np.arange(len(held.positions) - prefix)
        labels = np.concatenate([labels, alone])
        for states in (held.keys, held.values):
            states[:] = [
                _clustering.means(x.transpose(0, 1), labels).transpose(0, 1) for x in states
            ]
        held.hints = None if held.hints is None else _clustering.means(held.hints, labels)
        held.positions = held.positions[np.unique(labels, return_index=True)[1]]
        self._start_again(held, self.library, [None] * len(self._layers))

    def project(self, ratio: float) -> None:
        """Later tokens are stored in the same bases."""
        held, wide = self._read_all(), self.library
        bases = [
            [_low_rank.basis_of(states, ratio).to(self._home) for states in pair]
            for pair in zip(held.keys, held.values)
        ]
        narrow = _low_rank.narrowed(wide.path, wide.targets, *(x.shape[-1] for x in bases[0]))
        projections = []
        for index, (keys, values) in enumerate(bases):
            basis = Projection(keys, values)
            held.keys[index] = basis.of_keys(held.keys[index])
            held.values[index] = basis.of_values(held.values[index])
            projections.append(basis)
        self._start_again(held, narrow, list(projections))

    def _read_all(self) -> _Tokens:
        signal = "hint" if "hint" in self.library.signals else None
        layers = [self.read(index, signal=signal) for index in range(len(self._layers))]
        positions = layers[0].positions[0]
        live = int((positions >= 0).sum())
        return _Tokens(
            [torch.from_numpy(layer.keys[:, :live]) for layer in layers],
            [torch.from_numpy(layer.values[:, :live]) for layer in layers],
            torch.from_numpy(layers[0].scores[0, :live]) if signal else None,
            positions[:live],
        )

    def _start_again(
        self, held: _Tokens, library: kvx.Library, projections: list[Projection | None]
    ) -> None:
        """In a new pool, since a pool never shrinks."""
        old, earlier_layers, count = self._batch, self._layers, len(held.positions)
        device = old.caches[0].device
        old.caches[0].release()
        self.library = library
        self._origins, self._skipped = held.positions.astype(np.int32), old.slots - count
        batch = Batch([kvx.torch.Cache(library, device, max_drop=0)], max_drop=0)
        self._adopt(batch)
        batch.start(1)
        if library.policy:  # these tokens have been chosen already
            batch.set_budget({**old.budget, "min_length": count + 1})
        batch.plan(count, append_only=True)
        self._forward.prepare(count, None, self._home)
        if held.hints is not None:
            self._forward.hints = dict.fromkeys(library.cached_layers, held.hints[None, None])
        for index, (layer, earlier) in enumerate(zip(self._layers, earlier_layers)):
            layer.projection = basis = projections[index]
            scoring = {}
            if (queries := earlier.queries) is not None:
                queries = basis.of_keys(queries) if basis else queries
                # The policy observes a whole window of rows, so a short step's are repeated.
                rows = torch.arange(-count, 0, device=self._home) % queries.shape[1]
                sinks = None if earlier.sinks is None else earlier.sinks.float()
                scoring = {"q": layer.query_rows(queries[None, :, rows]), "sinks": sinks}
            states = (x[index][None].to(self._home).contiguous() for x in (held.keys, held.values))
            layer.store(*states, **scoring)
        self._commit()
        batch.slots = batch.fewest_slots = old.slots
        if library.policy:
            batch.set_budget(old.budget)

"""Estimates the KL divergence that a layout costs in each layer, with no pass through the model.

To second order the divergence is half the Fisher information of the change, which is the mean
square of (gradient · change) for gradients drawn from the model's own predictions. The gradients
are taken once, at every head's attention output. A layout's change to that output is then worked
out in full, from the keys or values that the real kernels store and read back. Queries and heads
are summed as if their errors were independent.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import cache_utils

import kvx
import kvx.torch
from kvx.eval._measure import progress
from kvx.eval._models import DTYPES, Subject
from kvx.eval._text import Passages
from kvx.eval.fit import _spec
from kvx.eval.fit._layouts import EXACT_FIRST, KEYS, LONGEST_GROUP, VALUES, Layout
from kvx.hf import _recurrent, _routing
from kvx.hf._model import cache_keyword
from kvx.torch._devices import device_for

_DRAWS = 2


@dataclass
class Attention:
    """One layer's attention for the last tokens of one passage."""

    info: kvx.LayerInfo
    q: torch.Tensor  # [kv_heads, query heads of each, queries, dim]
    k: torch.Tensor  # [kv_heads, tokens, dim]
    v: torch.Tensor
    sinks: torch.Tensor | None

    def positions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries' positions as a column, and the tokens' as a row."""
        positions = torch.arange(self.k.shape[1], device=self.k.device)
        return positions[-self.q.shape[2] :, None], positions

    def logits(self, keys: torch.Tensor) -> torch.Tensor:
        scaled = self.q.float() * self.info.scale
        logits = (scaled.flatten(1, 2) @ keys.float().mT).unflatten(1, self.q.shape[1:3])
        cap = self.info.softcap
        return cap * torch.tanh(logits / cap) if cap else logits

    def masked_logits(self) -> torch.Tensor:
        query, token = self.positions()
        hidden = (token > query) | (token <= query - (self.info.sliding_window or len(token)))
        if self.info.chunk:
            hidden |= token < query - query % self.info.chunk
        return self.logits(self.k).masked_fill(hidden, -torch.inf)

    def weights(self, logits: torch.Tensor) -> torch.Tensor:
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.float().view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


class _Recorder(transformers.DynamicCache):
    """A standard cache which, once it has a library, attends by itself and remembers how."""

    library: kvx.Library | None = None

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.layers: list[Any] = list(map(_keeping_all_tokens, self.layers))
        self._config = config
        # These have an entry for each call of attention. Several may read one layer's cache.
        self.numbers: list[int] = []
        self.attentions: list[Attention] = []
        self.outputs: list[torch.Tensor] = []

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *more: Any, **keywords: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = super().update(keys, values, layer, *more, **keywords)
        if self.library is None:
            return keys, values
        _routing.enter([self._config])  # not sooner, since the hooks of kvx.hf would undo it
        reader = SimpleNamespace(attend=functools.partial(self._attend, layer))
        return _routing.tag(keys.view_as(keys), reader), values

    def update_recurrent_state(self, state: Any, *more: Any, **keywords: Any) -> Any:
        """No pass follows the recorded one, whose gradients need the state that it began with."""
        return state if self.library else super().update_recurrent_state(state, *more, **keywords)

    def _attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, more: Mapping[str, Any]
    ) -> torch.Tensor:
        assert self.library
        info = self.library.layer(layer)
        tensors = q[0].unflatten(0, (k.shape[1], -1)), k[0], v[0]
        attention = Attention(info, *tensors, more.get("s_aux"))
        out = attention.weights(attention.masked_logits()) @ v[0, :, None].float()
        q, k, v = (tensor.detach() for tensor in tensors)
        self.numbers.append(layer)
        self.attentions.append(Attention(info, q, k, v, attention.sinks))
        self.outputs.append(out.requires_grad_())
        return out.flatten(0, 1).transpose(0, 1)[None].to(q.dtype).contiguous()


def _keeping_all_tokens(layer: Any) -> Any:
    if not getattr(layer, "is_sliding", False):
        return layer
    if _recurrent.is_known(layer):
        return cache_utils.LinearAttentionAndFullAttentionLayer(layer.number_of_states)
    return cache_utils.DynamicLayer()


class Sensitivity:
    """Of one model, on some passages. `library` gives the model's geometry."""

    def __init__(
        self,
        subject: Subject,
        passages: Passages,
        library: kvx.Library,
        device: str | None,
        residual: int,
    ) -> None:
        self._library, self._residual = library, residual
        self._device = device_for(device or subject.model.device)
        self._queries = len(passages.ids) * passages.scored
        self._flushed = passages.context - 2 - residual
        random = torch.Generator().manual_seed(0)
        self._layers: dict[int, list[tuple[Attention, torch.Tensor]]] = {
            number: [] for number in library.cached_layers
        }
        with progress("gradients", len(passages.ids)) as bar:
            for ids in passages.ids.to(subject.model.device):
                calls = self._record(subject, ids[None, :-1], passages.prompt, random)
                for number, attention, gradients in calls:
                    self._layers[number].append((attention, gradients))
                bar.update()

    def measure(self, layouts: Sequence[Sequence[Layout]]) -> list[np.ndarray]:
        """From the keys' layouts and the values', to the loss of each: [layouts, layers]."""
        filler = next(itertools.chain(*layouts))
        pairs = list(itertools.zip_longest(layouts[KEYS], layouts[VALUES], fillvalue=filler))
        caches_for = functools.cache(functools.partial(self._caches, pairs))
        losses = [np.zeros((len(side), len(self._layers))) for side in layouts]
        with progress(f"{sum(map(len, layouts))} layouts", len(self._layers)) as bar:
            for layer, passages in enumerate(self._layers.values()):
                attentions = [attention for attention, _ in passages]
                caches = caches_for(attentions[0].info.key_dim, attentions[0].info.value_dim)
                decoded = [
                    self._round_trip(cache, attentions, [index < len(side) for side in layouts])
                    for index, cache in enumerate(caches)
                ]
                for passage, (attention, gradients) in enumerate(passages):
                    for side, loss in enumerate(self._losses(attention, gradients)):
                        for index, layout in enumerate(layouts[side]):
                            read = decoded[index][side][passage]
                            losses[side][index, layer] += loss(layout, read)
                bar.update()
        # A layout that overflows is only a very bad one.
        return [np.nan_to_num(side / self._queries, nan=1e9, posinf=1e9) for side in losses]

    def _record(
        self, subject: Subject, ids: torch.Tensor, prompt: int, random: torch.Generator
    ) -> list[tuple[int, Attention, torch.Tensor]]:
        """Each call's layer and attention, and the gradients at its output: [draws, *shape]."""
        model, recorder = subject.model, _Recorder(subject.config)
        cached = {cache_keyword(model): recorder, "use_cache": True}
        with torch.no_grad():
            model(ids[:, :prompt], **cached, logits_to_keep=1)
        recorder.library = self._library
        try:
            logits = model(ids[:, prompt:], **cached).logits
        finally:
            _routing.leave([subject.config])
        log_probs = logits.float().log_softmax(-1)
        if not log_probs.exp().isfinite().all():
            raise kvx.UnsupportedError("the model's logits are not finite; try another --dtype")
        draws = []
        for _ in range(_DRAWS):
            # These have the covariance of sampled labels' gradients, and lighter tails.
            signs = torch.randint(2, log_probs.shape, generator=random).to(ids.device) * 2 - 1
            seeds = signs * (log_probs.detach() / 2).exp()
            draws.append(torch.autograd.grad(log_probs, recorder.outputs, seeds, retain_graph=True))
        gradients = [torch.stack(layer).bfloat16() for layer in zip(*draws)]
        return list(zip(recorder.numbers, recorder.attentions, gradients))

    def _caches(self, pairs: Sequence[_spec.Pair], key_dim: int, value_dim: int) -> list[kvx.Cache]:
        """One head for each pair of layouts. As layers of one library, they compile in parallel."""
        model = f"kvx.model layers {len(pairs)} q_heads 1 dtype {self._library.dtype}"
        model += f" head_dim {key_dim} value_dim {value_dim}"
        spec = _spec.write("candidates", dict(enumerate(pairs)), 0, [model])
        compiled = kvx.compile(spec, target=self._device.target)
        return [
            kvx.torch.Cache(compiled, self._device, layers=range(index, index + 1), max_drop=0)
            for index in range(len(pairs))
        ]

    def _round_trip(
        self, cache: kvx.Cache, attentions: Sequence[Attention], wanted: Sequence[bool]
    ) -> list[Any]:
        """Keys and values as they read back: [passages, kv_heads, flushed tokens, dim].

        The heads go in end to end, which is the same as apart since each is padded to whole groups.
        Later tokens stand in for the exact first ones.
        """
        padded = torch.arange(math.ceil(self._flushed / LONGEST_GROUP) * LONGEST_GROUP)
        padded = torch.where(padded < EXACT_FIRST, padded + EXACT_FIRST, padded)
        padded = padded.clamp(max=self._flushed - 1)
        given = [
            torch.stack([tensor[:, padded] for tensor in side])
            for side in zip(*((attention.k, attention.v) for attention in attentions))
        ]
        k, v = (side.flatten(0, 2)[:, None].to(DTYPES[self._library.dtype]) for side in given)
        sequence, layer = cache.sequence(), cache.layers.start
        cache.plan([sequence], len(k), append_only=True)
        cache.append(layer, k, v)
        read = [
            side.new_empty((1, sequence.rows(), side.shape[-1]), dtype=torch.float32)
            if on
            else None
            for side, on in zip(given, wanted)
        ]
        sequence.read(layer, into=kvx.Contents(*read))
        sequence.release()
        return [
            None if side is None else side[0, : len(k)].view(original.shape)[:, :, : self._flushed]
            for side, original in zip(read, given)
        ]

    def _losses(
        self, attention: Attention, gradients: torch.Tensor
    ) -> list[Callable[[Layout, torch.Tensor], float]]:
        """Functions from decoded keys, and from decoded values, to the loss of all queries."""
        count, gradients = self._flushed, gradients.float()
        query, token = attention.positions()
        logits = attention.masked_logits()
        weights = attention.weights(logits)
        exact = attention.logits(attention.k[:, :count])
        pulls = gradients @ attention.v.float()[:, None].mT  # gradient · value, for each token
        before = torch.einsum("dhgqt,hgqt->dhgq", pulls, weights)

        def quantized(layout: Layout) -> torch.Tensor:
            end = layout.quantized_tokens(query, self._residual)
            return ((token >= EXACT_FIRST) & (token < end))[:, :count].float()

        def total(changes: torch.Tensor) -> float:
            return float(changes.square().sum()) / (2 * _DRAWS)

        def of_keys(layout: Layout, keys: torch.Tensor) -> float:
            changed = logits.clone()
            changed[..., :count].addcmul_(attention.logits(keys).sub_(exact), quantized(layout))
            return total((pulls * attention.weights(changed)).sum(-1) - before)

        def of_values(layout: Layout, values: torch.Tensor) -> float:
            on_quantized = (weights[..., :count] * quantized(layout)).flatten(1, 2)
            change = on_quantized @ (values - attention.v[:, :count])
            return total((gradients * change.view(gradients.shape[1:])).sum(-1))

        return [of_keys, of_values]

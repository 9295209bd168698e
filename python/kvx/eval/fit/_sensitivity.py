"""Estimates the KL divergence that a layout costs in each layer, with no pass through the model.

To second order the divergence is half the Fisher information of the change, which is the mean
square of (gradient · change) for gradients drawn from the model's own predictions. The gradients
are taken once, at every head's attention output. A layout's change to that output is then worked
out in full, from the keys or values that the real kernels store and read back. Queries and heads
are summed as if their errors were independent.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

import kvx
import kvx.torch
from kvx.eval._measure import progress
from kvx.eval._models import DTYPES, Subject
from kvx.eval._text import Passages
from kvx.eval.fit import _spec
from kvx.eval.fit._layouts import KEYS, VALUES, Layout
from kvx.hf import _routing
from kvx.hf._model import cache_keyword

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
        super().__init__()
        self._config = config
        self.attentions: list[Attention] = []
        self.outputs: list[torch.Tensor] = []

    def update(self, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = super().update(*arguments, **keywords)
        if self.library is None:
            return keys, values
        _routing.enter([self._config])  # not sooner, since the hooks of kvx.hf would undo it
        return _routing.tag(keys.view_as(keys), self), values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, more: Mapping[str, Any]
    ) -> torch.Tensor:
        assert self.library
        info = self.library.layer(len(self.outputs))
        tensors = q[0].unflatten(0, (k.shape[1], -1)), k[0], v[0]
        attention = Attention(info, *tensors, more.get("s_aux"))
        out = attention.weights(attention.masked_logits()) @ v[0, :, None].float()
        q, k, v = (tensor.detach() for tensor in tensors)
        self.attentions.append(Attention(info, q, k, v, attention.sinks))
        self.outputs.append(out)
        return out.flatten(0, 1).transpose(0, 1)[None].to(q.dtype).contiguous()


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
        self._device = kvx.torch._device_for(device or subject.model.device)
        self._queries = len(passages.ids) * passages.scored
        self._flushed = self.flushed(passages.context - 2, residual)
        random = torch.Generator().manual_seed(0)
        recorded = []
        with progress("gradients", len(passages.ids)) as bar:
            for ids in passages.ids.to(subject.model.device):
                recorded.append(self._record(subject, ids[None, :-1], passages.prompt, random))
                bar.update()
        self._layers = list(zip(*recorded))

    @staticmethod
    def flushed(position: Any, residual: int) -> Any:
        """How many tokens are quantized when the token at a position attends."""
        return position - position % (residual or 1)

    def measure(self, layouts: Sequence[Sequence[Layout]]) -> list[np.ndarray]:
        """From the keys' layouts and the values', to the loss of each: [layouts, layers]."""
        filler = next(itertools.chain(*layouts))
        pairs = list(itertools.zip_longest(layouts[KEYS], layouts[VALUES], fillvalue=filler))
        caches = self._caches(pairs)
        losses = [np.zeros((len(side), len(self._layers))) for side in layouts]
        with progress(f"{sum(map(len, layouts))} layouts", len(self._layers)) as bar:
            for layer, passages in enumerate(self._layers):
                attentions = [attention for attention, _ in passages]
                decoded = [
                    self._round_trip(cache, attentions, [index < len(side) for side in layouts])
                    for index, cache in enumerate(caches)
                ]
                for passage, (attention, gradients) in enumerate(passages):
                    for side, loss in enumerate(self._losses(attention, gradients)):
                        for index in range(len(layouts[side])):
                            losses[side][index, layer] += loss(decoded[index][side][passage])
                bar.update()
        # A layout that overflows is only a very bad one.
        return [np.nan_to_num(side / self._queries, nan=1e9, posinf=1e9) for side in losses]

    def _record(
        self, subject: Subject, ids: torch.Tensor, prompt: int, random: torch.Generator
    ) -> list[tuple[Attention, torch.Tensor]]:
        """Each layer's attention, and the gradients at its output: [draws, *shape]."""
        model, recorder = subject.model, _Recorder(subject.config)
        cached = {cache_keyword(model): recorder, "use_cache": True}
        with torch.no_grad():
            model(ids[:, :prompt], **cached, logits_to_keep=1)
        recorder.library = self._library
        embedded = model.get_input_embeddings()(ids[:, prompt:]).requires_grad_()
        try:
            logits = model(inputs_embeds=embedded, **cached).logits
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
        return list(zip(recorder.attentions, gradients))

    def _caches(self, pairs: Sequence[_spec.Pair]) -> list[kvx.Cache]:
        """One head for each pair of layouts. As layers of one library, they compile in parallel."""
        library = self._library
        model = f"kvx.model layers {len(pairs)} q_heads 1 dtype {library.dtype}"
        model += f" head_dim {library.key_dim} value_dim {library.value_dim}"
        spec = _spec.write("candidates", pairs, self._residual, [model])
        compiled = kvx.compile(spec, target=self._device.target)
        return [
            kvx.torch.Cache(compiled, self._device, layers=range(index, index + 1), max_drop=0)
            for index in range(len(pairs))
        ]

    def _round_trip(
        self, cache: kvx.Cache, attentions: Sequence[Attention], wanted: Sequence[bool]
    ) -> list[Any]:
        """Keys and values as they read back: [passages, kv_heads, flushed tokens, dim].

        The heads go in end to end, which is the same as apart since each has whole groups.
        """
        given = [
            torch.stack([tensor[:, : self._flushed] for tensor in side])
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
            None if side is None else side[0, : len(k)].view(original.shape)
            for side, original in zip(read, given)
        ]

    def _losses(
        self, attention: Attention, gradients: torch.Tensor
    ) -> list[Callable[[torch.Tensor], float]]:
        """Functions from decoded keys, and from decoded values, to the loss of all queries."""
        count, gradients = self._flushed, gradients.float()
        query, token = attention.positions()
        quantized = (token < self.flushed(query, self._residual))[:, :count].float()
        logits = attention.masked_logits()
        weights = attention.weights(logits)
        exact = attention.logits(attention.k[:, :count])
        pulls = gradients @ attention.v.float()[:, None].mT  # gradient · value, for each token
        before = torch.einsum("dhgqt,hgqt->dhgq", pulls, weights)
        on_quantized = (weights[..., :count] * quantized).flatten(1, 2)

        def total(changes: torch.Tensor) -> float:
            return float(changes.square().sum()) / (2 * _DRAWS)

        def of_keys(keys: torch.Tensor) -> float:
            changed = logits.clone()
            changed[..., :count].addcmul_(attention.logits(keys).sub_(exact), quantized)
            return total((pulls * attention.weights(changed)).sum(-1) - before)

        def of_values(values: torch.Tensor) -> float:
            change = on_quantized @ (values - attention.v[:, :count])
            return total((gradients * change.view(gradients.shape[1:])).sum(-1))

        return [of_keys, of_values]

"""One layer of the cache, as transformers calls it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin

import kvx
import kvx.torch
from kvx.hf import _hints, _latent, _look_ahead
from kvx.hf._attention import turns_causality_off
from kvx.hf._batch import Batch
from kvx.hf._forward import Forward, both_directions
from kvx.hf._library import same_number
from kvx.hf._routing import tag
from kvx.hf._trial import Decoder
from kvx.torch._gradient import without_gradient

# Arguments of attention functions that a caller may add to a pass, and that kvx has no kernel for.
_REFUSED = ("position_bias", "alibi", "head_mask", "cu_seq_lens_q")


class _NoTensorError(kvx.UnsupportedError, AttributeError):
    """`hasattr` still has its answer."""


class _NoTensor:
    """Stands for a standard layer's `keys` or `values`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer, owner: type | None = None) -> NoReturn:
        raise _NoTensorError(
            f"a kvx cache packs its {self._name}, and holds no tensor of them; "
            f"cache.read({getattr(layer, 'index', 'layer')}).{self._name} decodes a copy"
        )

    def __set__(self, layer: Layer, tensor: object) -> None:
        if tensor is not None:
            raise kvx.UnsupportedError(
                f"a kvx cache packs its {self._name}, so they cannot be replaced; "
                "cache.reset() and cache.append(states) store others"
            )


class Layer(CacheLayerMixin):
    supports_early_init = False
    keys = _NoTensor()
    values = _NoTensor()

    def __init__(
        self,
        index: int,
        decoder: Decoder,
        cache: kvx.torch.Cache,
        batch: Batch,
        forward: Forward,
    ) -> None:
        super().__init__()
        attention = decoder.attentions[index]
        self.index = index
        self.is_sliding = bool(attention.sliding_window or attention.chunk)
        self.is_croppable = cache.library.policy is None  # with no trace, as drafts need
        self._attention = attention
        # Its turn to attend, and that of its cache's last reader, which stores the step.
        self._first_turn = decoder.order.index(index)
        self._last_turn = len(decoder.order) - 1 - decoder.order[::-1].index(index)
        self._cache = cache
        self._batch = batch
        self._forward = forward
        self._dtype = torch.bfloat16 if cache.library.dtype == "bf16" else torch.float16
        self._compiled_scale = cache.library.layer(index).scale

    def __repr__(self) -> str:
        return f"<layer {self.index} on {self._cache.device}>"

    def lazy_initialization(self, *states: torch.Tensor) -> None:
        """There is nothing to set up: a plan reserves the memory."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        forward = self._forward
        if forward.owner is None:
            raise kvx.InvalidStateError(
                "a kvx cache works only as an argument of the model that it was made for"
            )
        if forward.layers_done != self._first_turn:
            raise kvx.UnsupportedError(
                f"layer {self.index} came out of its turn; "
                "the model skips layers, or changes keys between the cache and attention"
            )
        if not self._attention.is_latent:
            return tag(key_states, self), value_states
        forward.latent = (self, key_states, value_states)
        return key_states, value_states

    def attend_to_latent(
        self,
        module: Any,
        q: torch.Tensor,
        latent: torch.Tensor,
        positional: torch.Tensor,
        asked: Mapping[str, Any],
    ) -> torch.Tensor | None:
        if self._forward.is_first:
            return self.attend(q, positional, latent, asked)
        absorption = _latent.Absorption(module, q, positional.shape[-1])
        return absorption.expand(self.attend(absorption.queries, positional, latent, asked))

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, asked: Mapping[str, Any]
    ) -> torch.Tensor | None:
        """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim].

        `asked` has the other arguments of the attention function. A first prompt is only stored,
        and None leaves its attention to the model's own.
        """
        self._check(asked)
        forward, scale, sinks = self._forward, asked.get("scaling"), asked.get("s_aux")
        sinks = None if sinks is None else sinks.float()
        stores = forward.layers_done == self._last_turn
        if forward.scorer is not None and stores:
            starts = self._batch.lengths()
            scores = _hints.from_scorer(forward.scorer, self.index, (q, k, v), forward.real, starts)
            forward.hints[self.index] = scores
        if forward.is_pressed:
            forward.unstored = (self, k, v)
            return None
        if forward.is_first and not stores:
            forward.layers_done += 1
            return None
        if forward.is_first:
            scored = self._cache.library.append_needs_q
            self.store(k, v, **({"q": self.query_rows(q, scale), "sinks": sinks} if scored else {}))
            return None

        batch, heads, tokens, _ = q.shape
        ahead = forward.pairs_ahead(asked["attention_mask"], batch, q.device)
        if ahead is not None and forward.is_stepwise:
            raise both_directions("an image among the labels")
        if turns_causality_off(asked) and (tokens > 1 or self.is_sliding):
            raise both_directions("is_causal=False")
        if ahead is not None and asked.get("is_causal") is False:
            raise both_directions("is_causal=False")
        rows = self.query_rows(q, scale)
        out_type = q.dtype if q.dtype == self._dtype and ahead is None else torch.float32
        out = rows.new_empty((rows.shape[0], heads, v.shape[-1]), dtype=out_type)
        lse = None if ahead is None else out.new_empty(out.shape[:2])
        arguments = (self.index, rows, self._rows(k), self._rows(v))
        hints = forward.hint_rows(self.index, k.device)
        if forward.is_stepwise:
            out = self._take_steps([*arguments[1:], out, hints], sinks)
        elif stores:
            out = self._cache.step(*arguments, out=out, lse=lse, sinks=sinks, hints=hints)
        else:
            out = self._cache.attend(*arguments, out=out, lse=lse, sinks=sinks)
        forward.layers_done += 1
        out = self._padded(out, batch)
        if ahead is not None:
            scale = self._attention.scale if scale is None else scale
            out = out.clone()  # which may change in place, whatever autograd has noted of it
            k = torch.cat([v, k], dim=-1) if self._attention.is_latent else k
            _look_ahead.join(
                out, self._padded(lse, batch), (q, k, v), ahead, self._attention, scale
            )
        return out if out_type == q.dtype else out.to(q.dtype)

    def _take_steps(self, tensors: list[Any], sinks: torch.Tensor | None) -> torch.Tensor:
        """The tensors are q, k, v, out and hints, in which each row's tokens are together."""
        tokens = self._forward.tokens

        def by_step(rows: torch.Tensor) -> torch.Tensor:
            return (
                rows.detach()
                .unflatten(0, (len(rows) // tokens, tokens))
                .transpose(0, 1)
                .contiguous()
            )

        q, k, v, out = map(by_step, tensors[:4])
        hints = None if tensors[4] is None else by_step(tensors[4])
        for token in range(tokens):
            own = None if hints is None else hints[token]
            self._cache.step(
                self.index, q[token], k[token], v[token], out=out[token], sinks=sinks, hints=own
            )
        return without_gradient(out.transpose(0, 1).flatten(0, 1), *tensors[:3])

    def store(self, k: torch.Tensor, v: torch.Tensor, **scoring: Any) -> None:
        hints = self._forward.hint_rows(self.index, k.device)
        self._cache.append(self.index, self._rows(k), self._rows(v), hints=hints, **scoring)
        self._forward.layers_done += 1

    def query_rows(self, q: torch.Tensor, scale: float | None = None) -> torch.Tensor:
        """Where the library was compiled with another scale, the queries make up the difference."""
        scale = self._attention.scale if scale is None else scale
        same = same_number(self._compiled_scale, scale)
        return self._rows(q if same else q.float() * (scale / self._compiled_scale))

    def _check(self, asked: Mapping[str, Any]) -> None:
        """The layer must still ask for what it did when the cache was made."""
        known = self._attention
        for name, before, now in (
            ("sliding window", known.stated_window, asked.get("sliding_window") or None),
            ("soft cap", known.softcap, asked.get("softcap") or None),
            ("use of sink logits", known.has_sinks, asked.get("s_aux") is not None),
        ):
            if now != before:
                raise kvx.UnsupportedError(
                    f"layer {self.index}'s {name} is {now}, "
                    f"but was {before} when the cache was made"
                )
        for name in _REFUSED:
            if asked.get(name) is not None:
                raise kvx.UnsupportedError(
                    f"layer {self.index} attends with {name}, for which kvx has no kernel"
                )

    def _rows(self, states: torch.Tensor) -> torch.Tensor:
        """The real tokens, as [rows, heads, dim]; a view where that is possible."""
        forward = self._forward
        rows = states.squeeze(2) if forward.tokens == 1 else states.transpose(1, 2).flatten(0, 1)
        if forward.real_rows is not None:
            rows = rows.index_select(0, forward.real_rows.to(rows.device))
        if rows.dtype == self._dtype:
            return rows
        if self._dtype == torch.float16:
            forward.watch_range(rows)
        return rows.to(self._dtype)

    def _padded(self, rows: torch.Tensor, batch: int) -> torch.Tensor:
        """From the real tokens' rows to [batch, tokens, ...]."""
        forward = self._forward
        if forward.real_rows is not None:
            padded = rows.new_zeros((batch * forward.tokens, *rows.shape[1:]))
            rows = padded.index_copy(0, forward.real_rows.to(rows.device), rows)
        return rows.view(batch, forward.tokens, *rows.shape[1:])

    def get_seq_length(self) -> int:
        return self._batch.slots

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        """kvx masks earlier tokens by itself, so the model's mask covers only the new ones."""
        length = query.shape[0] if isinstance(query, torch.Tensor) else query  # 4.57: positions
        return length, self._batch.slots

    def get_max_length(self) -> int:
        return -1

    def get_max_cache_shape(self) -> int:
        return -1

"""One layer of the cache, as transformers calls it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin

import kvx
import kvx.torch
from kvx.hf._attention import Attention, turns_causality_off
from kvx.hf._batch import Batch
from kvx.hf._forward import Forward, both_directions
from kvx.hf._library import same_number
from kvx.hf._routing import tag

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
        attention: Attention,
        cache: kvx.torch.Cache,
        batch: Batch,
        forward: Forward,
    ) -> None:
        super().__init__()
        self.index = index
        self.is_sliding = attention.sliding_window is not None
        self.is_croppable = cache.library.policy is None
        self._attention = attention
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
        if forward.layers_done != self.index:
            raise kvx.UnsupportedError(
                f"layer {self.index} came when layer {forward.layers_done} had yet to attend; "
                "the model skips layers, or changes keys between the cache and attention"
            )
        return tag(key_states, self), value_states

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
        if forward.is_first:
            scored = self._cache.library.append_needs_q
            self.store(k, v, **({"q": self.query_rows(q, scale), "sinks": sinks} if scored else {}))
            return None

        batch, heads, tokens, _ = q.shape
        if turns_causality_off(asked) and (tokens > 1 or self.is_sliding):
            raise both_directions("is_causal=False")
        forward.watch_mask(asked["attention_mask"], batch, q.device)
        rows = self.query_rows(q, scale)
        out_type = torch.float32 if q.dtype != self._dtype else q.dtype
        out = rows.new_empty((rows.shape[0], heads, v.shape[-1]), dtype=out_type)
        extras = {"out": out, "sinks": sinks, "hints": forward.hint_rows(k.device)}
        out = self._cache.step(self.index, rows, self._rows(k), self._rows(v), **extras)
        forward.layers_done += 1
        if forward.real_rows is not None:
            padded = out.new_zeros((batch * tokens, *out.shape[1:]))
            out = padded.index_copy(0, forward.real_rows.to(out.device), out)
        if out_type != q.dtype:
            out = out.to(q.dtype)
        return out.view(batch, tokens, heads, v.shape[-1])

    def store(self, k: torch.Tensor, v: torch.Tensor, **scoring: Any) -> None:
        hints = self._forward.hint_rows(k.device)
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

"""One layer of the cache, as transformers calls it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

import kvx
import kvx.torch
from kvx.hf._batch import Batch
from kvx.hf._model import check_attention
from kvx.hf._routing import tag


class Forward:
    """The forward pass under way, which a cache and its layers share."""

    def __init__(self) -> None:
        self.owner: torch.nn.Module | None = None  # whose hook began it; None between passes
        self.tokens = 0
        self.is_first = False
        # Both None with no padding.
        self.real: torch.Tensor | None = None  # [batch, tokens], on the host
        self.real_rows: torch.Tensor | None = None  # its flat indices, beside the inputs
        self.layers_done = 0
        self.hints: torch.Tensor | None = None  # f32 [batch, tokens]

    def check_hints(self, size: int, tokens: int) -> None:
        if self.hints is not None and (shape := tuple(self.hints.shape)) != (size, tokens):
            self.hints = None
            raise kvx.InvalidArgumentError(f"the hints had shape {shape}, not {(size, tokens)}")

    def hint_rows(self, device: torch.device) -> torch.Tensor | None:
        if self.hints is None:
            return None
        rows = self.hints.to(device).flatten().contiguous()
        return rows if self.real_rows is None else rows[self.real_rows.to(device)]

    def prepare(self, tokens: int, real: torch.Tensor | None, device: torch.device) -> None:
        self.tokens, self.real = tokens, real
        self.real_rows = None if real is None else real.flatten().nonzero().flatten().to(device)


class Layer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, index: int, cache: kvx.torch.Cache, batch: Batch, forward: Forward) -> None:
        super().__init__()
        self.index = index
        self.is_sliding = cache.library.layer(index).sliding_window is not None
        self.is_croppable = cache.library.policy is None
        self._cache = cache
        self._batch = batch
        self._forward = forward
        self._dtype = torch.bfloat16 if cache.library.dtype == "bf16" else torch.float16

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
                "a kvx cache works only as past_key_values of the model that it was made for"
            )
        if forward.layers_done != self.index:
            raise kvx.UnsupportedError(
                f"layer {self.index} came when layer {forward.layers_done} had yet to attend; "
                "the model skips layers, or changes keys between the cache and attention"
            )
        return tag(key_states, self), value_states

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        own: str,
        arguments: Mapping[str, Any],
    ) -> torch.Tensor | None:
        """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim].

        A first prompt is only stored, and None leaves its attention to the model's `own`.
        """
        forward, sinks = self._forward, arguments.get("s_aux")
        sinks = None if sinks is None else sinks.float()
        if forward.is_first:
            if not torch.compiler.is_compiling():
                check_attention(self._cache.library, self.index, own, arguments)
            scored = self._cache.library.append_needs_q
            self.store(k, v, **({"q": self._rows(q), "sinks": sinks} if scored else {}))
            return None

        batch, heads, tokens, _ = q.shape
        rows = self._rows(q)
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

    def _rows(self, states: torch.Tensor) -> torch.Tensor:
        """The real tokens, as [rows, heads, dim]; a view where that is possible."""
        forward = self._forward
        rows = states.squeeze(2) if forward.tokens == 1 else states.transpose(1, 2).flatten(0, 1)
        if forward.real_rows is not None:
            rows = rows.index_select(0, forward.real_rows.to(rows.device))
        return rows if rows.dtype == self._dtype else rows.to(self._dtype)

    def get_seq_length(self) -> int:
        return self._batch.slots

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        """A mask is needed only for a first prompt, so it never has to cover earlier tokens."""
        length = query.shape[0] if isinstance(query, torch.Tensor) else query  # 4.57: positions
        return length, self._batch.slots

    def get_max_length(self) -> int:
        return -1

    def get_max_cache_shape(self) -> int:
        return -1

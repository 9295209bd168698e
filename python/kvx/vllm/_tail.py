"""A layer's newest tokens, in 16 bits. To vLLM they are a second layer, with a cache of its own."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

import kvx
from kvx.vllm._base import BaseBackend, BaseBuilder, in_bytes

# A sliding tail holds up to two such blocks more than it needs.
_SLIDING_BLOCK_TOKENS = 32


class _TailBuilder(BaseBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        return common_attn_metadata.block_table_tensor

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        pass


class _TailBackend(BaseBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _TailBuilder


class Tail(torch.nn.Module, AttentionLayerBase):
    """Its metadata in a forward pass is its block table."""

    def __init__(self, owner: Any, layout: kvx.PagedLayout) -> None:
        super().__init__()
        self._layout = layout
        self._heads = {"num_kv_heads": owner.num_kv_heads, "head_size": owner.head_size}
        self.kv_cache = torch.tensor([])

    def get_attn_backend(self) -> type:
        return _TailBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        # A drafter runs ahead of the target by one draft, and may go back behind it by another.
        rows = self._layout.tail_tokens + 2 * (max_decode_query_len(vllm_config) - 1)
        tokens = vllm_config.cache_config.block_size
        if self._layout.tail_slides:
            spec = self._spec(block_size=math.gcd(tokens, _SLIDING_BLOCK_TOKENS))
            return SlidingWindowManager.layer_config(spec, sliding_window=rows)
        # Prefix hits are aligned to every cache's block, so the ring claims the others' size.
        spec = self._spec(block_size=tokens, tokens_per_state=Fraction(tokens, rows))
        return CircularBufferManager.layer_config(spec)

    def _spec(self, **blocks: Any) -> Any:
        spec = AttentionSpec(dtype=torch.uint8, **self._heads, **blocks)
        return in_bytes(spec, self._layout.tail_row_bytes)

"""What the cache of pages and the cache of tails both tell vLLM."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

_BLOCK_ALIGNMENT = 16


def in_bytes(spec: Any, token_bytes: int) -> Any:
    """A cache's spec, with so many bytes for each token and head."""
    return dataclasses.replace(
        spec,
        dtype=torch.uint8,
        state_content_bytes=token_bytes,
        block_stride_alignment=_BLOCK_ALIGNMENT,
    )


class BaseBuilder(AttentionMetadataBuilder):
    # A graph would serve any batch, but with the kernels that suit the one that it was captured on.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return max_decode_query_len(vllm_config)


class BaseBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "KVX"

    @staticmethod
    def get_impl_cls() -> Any:
        return AttentionImpl

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """A head's bytes of a block lie together, and unlike caches can share a pool."""
        return (KVCacheLayout.BLHNC,)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

"""What kvx's backend cannot serve. Each is refused while the engine starts."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.platforms import current_platform

import kvx


def refusal(what: str, advice: str = "choose another backend") -> kvx.UnsupportedError:
    return kvx.UnsupportedError(f"the KVX attention backend does not support {what}; {advice}")


def advice_on_cache_type(dtype: torch.dtype) -> str:
    return f"kvx quantizes the cache itself, so pass --kv-cache-dtype {str(dtype).split('.')[1]}"


def check_engine(config: Any) -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise refusal(f"the platform {current_platform.device_name}")
    if config.model_config.use_mla:
        raise refusal("latent attention (MLA)")
    if config.kv_transfer_config is not None:
        raise refusal("KV connectors, which offloading uses too")
    if config.cache_config.kv_sharing_fast_prefill:
        raise refusal("--kv-sharing-fast-prefill", "a step needs a query for each of its tokens")
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        raise refusal("--disable-hybrid-kv-cache-manager", "its 16-bit tail is a second cache")


def check_layer(layer: Any, backend: type) -> None:
    # vLLM wraps a backend to cut a batch at its chunks, which kvx's kernels do by themselves.
    if layer.attn_backend is not backend and type(layer) is not ChunkedLocalAttention:
        raise refusal(f"{type(layer).__name__}, such as {layer.layer_name}")
    if layer.kv_cache_torch_dtype != layer.dtype:
        raise refusal(f"a KV cache in {layer.kv_cache_dtype}", advice_on_cache_type(layer.dtype))


def check_blocks(cache: Any, layout: kvx.PagedLayout) -> None:
    unit = layout.unit_tokens
    sizes = {
        "--block-size": cache.block_size if cache.user_specified_block_size else None,
        "--prefix-match-unit": cache.prefix_match_unit,
    }
    for flag, size in sizes.items():
        if size is not None and size % unit != 0:
            raise refusal(f"{flag} {size} with this scheme", f"give a multiple of {unit}")

"""Compiles the scheme for the layers of a model."""

from __future__ import annotations

import functools
import statistics
from dataclasses import dataclass

import torch
from vllm.logger import init_logger

import kvx
from kvx._compile import best_targets
from kvx._engine_scheme import Scheme
from kvx.torch._devices import device_for

logger = init_logger("vllm.kvx")


@dataclass(frozen=True)
class Geometry:
    """How a layer attends, with the heads that one rank has."""

    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float
    sliding_window: int | None
    chunk: int | None
    softcap: float | None
    sinks: bool


@functools.cache
def library_for(
    scheme: Scheme, geometry: Geometry, layers: int, device: torch.device
) -> kvx.Library:
    """A library in which all of the model's layers have this geometry.

    A rank may have only some layers. Their library is the same for every rank that has such a
    layer, so one rank compiles it while the others wait.
    """
    ours = device_for(device)
    settings = ("sliding_window", "chunk", "scale", "softcap")
    attention = {name: getattr(geometry, name) for name in settings}
    model = {
        "kvx_model": 1,
        **{
            name: getattr(geometry, name)
            for name in ("q_heads", "kv_heads", "head_dim", "value_dim")
        },
        "dtype": "bf16" if geometry.dtype == torch.bfloat16 else "f16",
        "sinks": geometry.sinks,
        "layers": [attention] * layers,
    }
    library = kvx.compile(
        scheme.spec,
        model=model,
        target=best_targets([ours]),
        for_device=[ours] if ours.id.startswith("vulkan:") else None,
        paged=True,
        **dict(scheme.overrides),
    )
    layouts = map(library.paged_layout, range(layers))
    token_bits = statistics.fmean(8 * each.unit_bytes / each.unit_tokens for each in layouts)
    bits = token_bits / (geometry.head_dim + geometry.value_dim)
    logger.info_once(
        "kvx stores the KV cache as %s: %.2f bits per value, so a block's bytes hold %.2f times "
        "the tokens that they would in 16 bits",
        str(scheme),
        bits,
        16 / bits,
    )
    return library

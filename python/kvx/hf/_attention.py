"""How one layer attends, worked out from one call of its attention function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvx.hf import _routing
from kvx.hf._errors import NotServableError
from kvx.hf._mask_rules import MaskRule, window_and_chunk_of

# Tensors that models hand on from their own inputs, and that no attention function uses.
_PASSED_ALONG = ("position_ids", "cache_position")


@dataclass(frozen=True)
class Attention:
    q_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    has_sinks: bool
    sliding_window: int | None
    chunk: int | None
    scale: float
    softcap: float | None
    stated_window: int | None  # the argument; many models leave the window to the mask
    is_latent: bool = False  # the values are a latent, and the keys only the positional part


def observe(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    asked: Mapping[str, Any],
    rule: MaskRule | None,
) -> Attention:
    """`rule` is that of the layer's mask, unless the model made the mask by itself."""
    own = _routing.own_name(module.config)
    stated_window = asked.get("sliding_window") or None
    window, chunk = (stated_window, None) if rule is None else window_and_chunk_of(rule)
    if "flash" in own:  # which takes no notice of a mask's rule
        window = stated_window
    if turns_causality_off({"is_causal": getattr(module, "is_causal", True), **asked}):
        raise NotServableError("attends in both directions, not causally")
    for name, value in asked.items():
        if torch.is_tensor(value) and name not in ("attention_mask", "s_aux", *_PASSED_ALONG):
            raise NotServableError(f"attends with {name}, for which kvx has no kernel")

    scale = asked.get("scaling")
    if scale is None:
        scale = _eager_scale(module, q, k, v, asked) if own == "eager" else k.shape[-1] ** -0.5
    attention = Attention(
        q_heads=q.shape[1],
        kv_heads=k.shape[1],
        key_dim=k.shape[-1],
        value_dim=v.shape[-1],
        has_sinks=asked.get("s_aux") is not None,
        sliding_window=window,
        chunk=chunk,
        scale=float(scale),
        softcap=asked.get("softcap") or None,
        stated_window=stated_window,
    )
    if own == "eager":
        _check_eager(attention, module, q, k, v, asked)
    return attention


def turns_causality_off(asked: Mapping[str, Any]) -> bool:
    """Where there is a whole mask, that decides, and some models then pass is_causal=False."""
    mask = asked["attention_mask"]
    return asked.get("is_causal") is False and (mask is None or len(mask.shape) != 4)


def _eager(module: Any, tensors: list[torch.Tensor], asked: Mapping[str, Any]) -> torch.Tensor:
    """The last query's output, [heads, dim], under no mask."""
    keywords = {name: value for name, value in asked.items() if name != "attention_mask"}
    with torch.autocast(tensors[0].device.type, enabled=False):
        return _routing.eager_function(module)(module, *tensors, None, **keywords)[0][0, -1]


def _eager_scale(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, asked: Mapping[str, Any]
) -> float:
    """Measures a scale that the model's own function keeps to itself."""
    q, k, v = (torch.zeros_like(x[:, :, :2], dtype=torch.float32) for x in (q, k, v))
    q[:, :, 1, 0] = k[:, :, 0, 0] = 2
    v[:, :, 0] = 1
    scale = torch.logit(_eager(module, [q, k, v], asked)[0, 0].double()).item() / 4
    usual: float = k.shape[-1] ** -0.5
    return usual if math.isclose(scale, usual, rel_tol=2e-3) else float(f"{scale:.6g}")


def _check_eager(
    attention: Attention,
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    asked: Mapping[str, Any],
) -> None:
    """A model's own function may do more than its arguments say, so try it on large logits."""
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(x.shape, generator=random, device="cpu").to(x.device) for x in (q, k, v))
    q *= 4 / (attention.scale * attention.key_dim**0.5)
    got = _eager(module, [q, k, v], asked)

    group = attention.q_heads // attention.kv_heads
    k, v = (x[0].repeat_interleave(group, dim=0) for x in (k, v))
    logits = (k * q[0, :, -1:]).sum(-1) * attention.scale
    if cap := attention.softcap:
        logits = cap * torch.tanh(logits / cap)
    if attention.has_sinks:
        logits = torch.cat([logits, asked["s_aux"].float().view(-1, 1)], dim=1)
    wanted = (logits.softmax(-1)[:, : v.shape[1], None] * v).sum(1)
    if got.shape != wanted.shape or not (got - wanted).norm() <= 0.01 * wanted.norm():
        raise NotServableError(
            "has an attention function that is no softmax of scaled dot products, "
            "for which kvx has no kernel"
        )

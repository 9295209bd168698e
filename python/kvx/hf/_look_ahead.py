"""Tokens that see later ones, as those of an image do in Gemma 3 and 4.

kvx's kernels are causal. What a query sees of its own step beyond that is attended to here, and the
two results are joined by their log-sum-exps.
"""

from __future__ import annotations

import torch

from kvx.hf._attention import Attention

_QUERIES_AT_ONCE = 256


def pairs_beyond(mask: torch.Tensor, real: torch.Tensor | None, size: int) -> torch.Tensor:
    """From the model's mask to whether a query sees a later token: [batch, tokens, tokens]."""
    own = mask[:, 0, :, -mask.shape[2] :]
    ahead = (own if own.dtype == torch.bool else own == 0).triu(1).expand(size, -1, -1)
    if real is None:
        return ahead
    real = real.to(mask.device)
    return ahead & real[:, :, None] & real[:, None]


def join(
    out: torch.Tensor,
    lse: torch.Tensor,
    states: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    ahead: torch.Tensor,
    attention: Attention,
    scale: float,
) -> None:
    """Amends `out`, f32 [batch, tokens, heads, dim]. `states` are the model's q, k and v."""
    for row, (pairs, q, k, v) in enumerate(zip(ahead.to(out.device), *states)):
        for queries in pairs.any(dim=1).nonzero().flatten().split(_QUERIES_AT_ONCE):
            seen = pairs[queries].any(dim=0).nonzero().flatten()
            grouped = q[:, queries].float().unflatten(0, (attention.kv_heads, -1))
            logits = grouped @ k[:, None, seen].float().mT * scale
            if cap := attention.softcap:
                logits = cap * torch.tanh(logits / cap)
            logits = logits.masked_fill(~pairs[queries][:, seen], -torch.inf)
            causal = lse[row, queries].T.unflatten(0, grouped.shape[:2])
            weights = torch.cat([causal[..., None], logits], dim=-1).softmax(-1)
            further = (weights[..., 1:] @ v[:, None, seen].float()).flatten(0, 1).transpose(0, 1)
            kept = weights[..., :1].flatten(0, 1).transpose(0, 1)
            out[row, queries] = out[row, queries] * kept + further

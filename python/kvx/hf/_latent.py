"""Latent attention (MLA), with the projections absorbed into the queries and the output.

A model caches a latent and a positional key for each token, and its `kv_b_proj` expands the latent
to each head's key and value. That is linear, so it can be applied to the other factor instead.
"""

from __future__ import annotations

from typing import Any

import torch


def is_expansion(module: Any, layer: Any, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether k and v are just that of what a standard cache's layer holds."""
    project = getattr(module, "kv_b_proj", None)
    latent, positional = getattr(layer, "keys", None), getattr(layer, "values", None)
    if project is None or latent is None or positional is None:
        return False
    if latent.shape[1:] != (1, k.shape[2], project.in_features):
        return False
    own = k.shape[-1] - positional.shape[-1]
    wanted = torch.cat([k[..., :own], v], dim=-1).transpose(1, 2).flatten(2)
    return (
        torch.equal(project(latent.to(k.device))[:, 0], wanted)
        and bool((k[..., own:] == positional.to(k.device)).all())
        and not project(torch.zeros_like(latent, device=k.device)).any()
    )


class Absorption:
    """For one step. `q` is the model's, [batch, heads, tokens, dim]."""

    def __init__(self, module: Any, q: torch.Tensor, positional_dim: int) -> None:
        project = module.kv_b_proj
        if type(project) is torch.nn.Linear and "forward" not in vars(project):
            weight = project.weight
        else:  # Quantized, adapted or offloaded weights are known only by what they do.
            weight = project(torch.eye(project.in_features, dtype=q.dtype, device=q.device)).T
        weight = weight.unflatten(0, (q.shape[1], -1)).to(q.dtype)
        own = q.shape[-1] - positional_dim
        absorbed = torch.einsum("bhtd,hdl->bhtl", q[..., :own], weight[:, :own])
        self.queries = torch.cat([absorbed, q[..., own:]], dim=-1)
        self._to_values = weight[:, own:]

    def expand(self, out: torch.Tensor) -> torch.Tensor:
        """From weighted sums of latents to those of values, [batch, tokens, heads, dim]."""
        return torch.einsum("bthl,hdl->bthd", out, self._to_values)

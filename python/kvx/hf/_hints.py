"""The numbers that a caller gives a policy for each token, as tensors or through a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import kvx

POLICY = "scored"  # which keeps the tokens with the highest hints
Hints = dict[int, torch.Tensor]  # for each layer that has any, f32 [batch, kv_heads or 1, tokens]


@dataclass(frozen=True)
class Tokens:
    """What a scoring function sees: one row's prompt in one layer, without padding."""

    layer: int
    queries: torch.Tensor  # [q_heads, tokens, dim]; queries and keys have their RoPE
    keys: torch.Tensor  # [kv_heads, tokens, dim]
    values: torch.Tensor
    start: int  # how many tokens the row had before these


Scorer = Callable[[Tokens], torch.Tensor]


def by_layer(given: Any, library: kvx.Library) -> Hints:
    if "hint" not in library.signals:
        raise kvx.InvalidArgumentError(f"{library.name} has no policy that reads hints")
    if not isinstance(given, Mapping):
        given = dict.fromkeys(library.cached_layers, torch.as_tensor(given))
    hints = {}
    for layer, numbers in given.items():
        tensor, heads = torch.as_tensor(numbers).detach().float(), library.layer(layer).kv_heads
        hints[layer] = tensor[:, None] if tensor.ndim == 2 else tensor
        if hints[layer].ndim != 3 or hints[layer].shape[1] not in (1, heads):
            raise kvx.InvalidArgumentError(
                f"the hints of layer {layer} have shape {tuple(tensor.shape)}, not [batch, tokens] "
                f"or [batch, {heads} KV heads, tokens]"
            )
    return hints


def check_shape(hints: Hints, size: int, tokens: int) -> None:
    for tensor in hints.values():
        if (shape := (tensor.shape[0], tensor.shape[2])) != (size, tokens):
            raise kvx.InvalidArgumentError(f"the hints had shape {shape}, not {(size, tokens)}")


def as_rows(hints: torch.Tensor) -> torch.Tensor:
    """From [batch, heads, tokens] to a row for each token, as the runtime takes them."""
    return hints.transpose(1, 2).flatten(0, 1).squeeze(1).contiguous()


def from_scorer(
    scorer: Scorer,
    layer: int,
    states: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    real: torch.Tensor | None,
    starts: list[int],
) -> torch.Tensor:
    """`states` are the model's q, k and v, and `real` marks the tokens that are not padding."""
    size, heads, tokens, _ = states[1].shape
    hints = states[1].new_zeros((size, heads, tokens), dtype=torch.float32)
    for row, start in enumerate(starts):
        own = slice(None) if real is None else real[row].to(hints.device)
        q, k, v = (each[row].detach()[:, own] for each in states)
        if k.shape[1] == 0:
            continue
        scores = scorer(Tokens(layer, q, k, v, start))
        if getattr(scores, "shape", None) not in (k.shape[:2], k.shape[1:2]):
            raise kvx.InvalidArgumentError(
                f"score gave {getattr(scores, 'shape', type(scores).__name__)} for layer {layer}, "
                f"not a tensor of {list(k.shape[:2])} or {list(k.shape[1:2])}"
            )
        hints[row, :, own] = torch.as_tensor(scores).detach().to(hints)
    return hints

"""Keys and values from another cache, in which a sliding layer has lost its oldest tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import cache_utils

import kvx
from kvx.hf._attention import Attention

Pair = tuple[torch.Tensor, torch.Tensor]

_PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def pairs_and_tokens(
    states: Any, layers: Sequence[Attention], tokens: int | None
) -> tuple[list[Pair], int]:
    """Each layer's tensors, and how many tokens they stand for, which the caller may know."""
    if isinstance(states, transformers.Cache):
        pairs = [_held_by(layer, index) for index, layer in enumerate(states.layers)]
        tokens = int(states.get_seq_length()) if tokens is None else tokens
    else:
        pairs = [(keys, values) for keys, values, *_ in states]
    if len(pairs) != len(layers):
        raise kvx.InvalidArgumentError(f"{len(pairs)} layers given for {len(layers)}")
    if not all(torch.is_tensor(x) and x.ndim == 4 for pair in pairs for x in pair):
        raise kvx.InvalidArgumentError("keys and values must be [batch, kv_heads, tokens, dim]")

    lengths = [keys.shape[2] for keys, _ in pairs]
    if tokens is None:
        tokens = max(lengths)
        if all(layer.sliding_window in (n, n + 1) for n, layer in zip(lengths, layers)):
            raise kvx.InvalidArgumentError(
                f"every layer has a full sliding window of {tokens} tokens, which does not tell "
                "how many came before; give the standard cache itself, or the attention_mask"
            )
    for index, (pair, length, layer) in enumerate(zip(pairs, lengths, layers)):
        is_window = layer.sliding_window and layer.sliding_window - 1 <= length < tokens
        front = (len(pairs[0][0]), layer.kv_heads, length if is_window else tokens)
        wanted = [(*front, layer.key_dim), (*front, layer.value_dim)]
        if (shapes := [tuple(tensor.shape) for tensor in pair]) != wanted:
            raise kvx.InvalidArgumentError(f"layer {index} has shapes {shapes}, not {wanted}")
    return pairs, tokens


def lengthened(states: torch.Tensor, tokens: int) -> torch.Tensor:
    """Copies of the oldest token take the lost ones' places, since they widen no group's range."""
    lost = tokens - states.shape[2]
    return torch.cat([states[:, :, :1].expand(-1, -1, lost, -1), states], 2) if lost else states


def check_padding(
    pairs: list[Pair], layers: Sequence[Attention], real: torch.Tensor | None
) -> None:
    """kvx's window passes over padding, so it may reach further back than a standard cache kept."""
    for index, ((keys, _), layer) in enumerate(zip(pairs, layers)):
        if real is None or layer.sliding_window is None:
            continue
        held = real[:, real.shape[1] - keys.shape[2] :].sum(dim=1)
        if ((held < real.sum(dim=1)) & (held < layer.sliding_window - 1)).any():
            raise kvx.UnsupportedError(
                f"layer {index} has padding within its sliding window, and has lost the tokens "
                "before that; pad on the left, or give the text to the model with the kvx cache"
            )


def _held_by(layer: Any, index: int) -> Pair:
    if type(layer) not in _PLAIN_LAYERS:
        raise kvx.InvalidArgumentError(
            f"layer {index} is a {type(layer).__name__}, not one of a dynamic or a static cache"
        )
    if layer.keys is None:
        raise kvx.InvalidArgumentError(f"layer {index} holds no tokens")
    tokens = int(layer.get_seq_length())  # a static layer has room for more
    return layer.keys[:, :, :tokens], layer.values[:, :, :tokens]

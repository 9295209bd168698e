"""Keys and values from another cache, in which a sliding layer has lost its oldest tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import cache_utils

import kvx
from kvx.hf import _recurrent
from kvx.hf._attention import Attention
from kvx.hf._trial import Decoder

Pair = tuple[torch.Tensor, torch.Tensor]

_PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def pairs_and_tokens(
    states: Any, decoder: Decoder, tokens: int | None
) -> tuple[dict[int, Pair], int]:
    """Each layer's tensors, and how many tokens they stand for, which the caller may know."""
    is_cache, layers = isinstance(states, transformers.Cache), decoder.attentions
    given = list(states.layers if is_cache else states)
    # The last layers may be left out if they have no cache.
    if not max(layers) < len(given) <= decoder.layers:
        raise kvx.InvalidArgumentError(f"{len(given)} layers given for {decoder.layers}")
    if is_cache:
        pairs = {number: _held_by(given[number], number) for number in layers}
        tokens = int(states.get_seq_length()) if tokens is None else tokens
    else:
        pairs = {number: (given[number][0], given[number][1]) for number in layers}
    if decoder.is_latent:  # which a standard cache holds as its keys
        pairs = {number: (positional, latent) for number, (latent, positional) in pairs.items()}
    if not all(torch.is_tensor(x) and x.ndim == 4 for pair in pairs.values() for x in pair):
        raise kvx.InvalidArgumentError("keys and values must be [batch, kv_heads, tokens, dim]")

    lengths = {number: keys.shape[2] for number, (keys, _) in pairs.items()}
    if tokens is None:
        tokens = max(lengths.values())
        if all(_reach(layers[number]) in (n, n + 1) for number, n in lengths.items()):
            raise kvx.InvalidArgumentError(
                f"every layer has a full sliding window of {tokens} tokens, which does not tell "
                "how many came before; give the standard cache itself, or the attention_mask"
            )
    size = len(pairs[min(pairs)][0])
    for number, layer in layers.items():
        length, reach = lengths[number], _reach(layer)
        is_window = reach and reach - 1 <= length < tokens
        front = (size, layer.kv_heads, length if is_window else tokens)
        wanted = [(*front, layer.key_dim), (*front, layer.value_dim)]
        if (shapes := [tuple(tensor.shape) for tensor in pairs[number]]) != wanted:
            raise kvx.InvalidArgumentError(f"layer {number} has shapes {shapes}, not {wanted}")
    return pairs, tokens


def _reach(layer: Attention) -> int | None:
    """A standard cache keeps a chunk's tokens as it keeps a sliding window's."""
    return layer.sliding_window or layer.chunk


def lengthened(states: torch.Tensor, tokens: int) -> torch.Tensor:
    """Copies of the oldest token take the lost ones' places, since they widen no group's range."""
    lost = tokens - states.shape[2]
    return torch.cat([states[:, :, :1].expand(-1, -1, lost, -1), states], 2) if lost else states


def check_padding(
    pairs: Mapping[int, Pair], layers: Mapping[int, Attention], real: torch.Tensor | None
) -> None:
    """kvx's window passes over padding, so it may reach further back than a standard cache kept."""
    for index, (keys, _) in pairs.items():
        if real is None or (reach := _reach(layers[index])) is None:
            continue
        held = real[:, real.shape[1] - keys.shape[2] :].sum(dim=1)
        if ((held < real.sum(dim=1)) & (held < reach - 1)).any():
            raise kvx.UnsupportedError(
                f"layer {index} has padding within its sliding window, and has lost the tokens "
                "before that; pad on the left, or give the text to the model with the kvx cache"
            )


def _held_by(layer: Any, index: int) -> Pair:
    if type(layer) not in _PLAIN_LAYERS and not _recurrent.is_known(layer):
        raise kvx.InvalidArgumentError(
            f"layer {index} is a {type(layer).__name__}, not one of a dynamic or a static cache"
        )
    if getattr(layer, "keys", None) is None:
        raise kvx.InvalidArgumentError(f"layer {index} holds no tokens")
    tokens = int(layer.get_seq_length())  # a static layer has room for more
    return layer.keys[:, :, :tokens], layer.values[:, :, :tokens]

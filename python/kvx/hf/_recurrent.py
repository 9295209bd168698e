"""The states of a hybrid's linear, Mamba and convolution layers, which transformers keeps."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import cache_utils

import kvx

# transformers 4 gives each hybrid a cache of its own kind, and has none of these.
_KNOWN = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_numbers = itertools.count()


def is_known(layer: object) -> bool:
    return any(type(layer) is getattr(cache_utils, name, None) for name in _KNOWN)


def is_for_keys(layer: object) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin)


def has_state(layer: Any) -> bool:
    return is_known(layer) and any(
        state is not None
        for states in (layer.conv_states, layer.recurrent_states)
        for state in (states.values() if isinstance(states, dict) else [states])
    )


@functools.cache
def with_state(layer_type: type) -> type:
    """For a layer that both attends and has a state, as those of Falcon-H1 do."""
    linear = cache_utils.LinearAttentionLayer
    members = {"lazy_initialization": linear.lazy_initialization}
    return type(layer_type.__name__, (layer_type, linear), members)


def copy_state(source: Any, layer: Any) -> None:
    """Of a layer that attends too, it leaves out the keys and values."""
    names = {*vars(cache_utils.LinearAttentionLayer())}
    names |= {name for name in vars(source) if "recurrent" in name}
    vars(layer).update(copy.deepcopy({name: vars(source)[name] for name in names}))


class States:
    """Does to the layers' states what their cache does to its keys and values."""

    def __init__(self, layers: Mapping[int, Any]) -> None:
        self.layers = layers

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each state with a name, and without the past that a layer may be recording."""
        for number, layer in self.layers.items():
            for index, state in layer.conv_states.items():
                if state is not None:
                    yield f"conv.{number}.{index}", state[..., -layer.conv_kernel_size[index] :]
            for index, state in layer.recurrent_states.items():
                if state is not None:
                    yield f"recurrent.{number}.{index}", state

    def addresses(self) -> tuple[int, ...]:
        """Where the states lie, which a CUDA graph fixes. One that records its past moves."""
        return tuple(
            state.data_ptr() if not getattr(layer, "record_past", False) else next(_numbers)
            for layer in self.layers.values()
            for state in (*layer.conv_states.values(), *layer.recurrent_states.values())
            if state is not None
        )

    def select(self, rows: torch.Tensor) -> None:
        for layer in self.layers.values():
            cache_utils.LinearAttentionLayer.reorder_cache(layer, rows)

    def record_past(self, options: Mapping[str, Any]) -> None:
        for layer in self.layers.values():
            layer.activate_past_recording(**options)

    def require_past(self, tokens: int) -> None:
        for number, layer in self.layers.items():
            if tokens > _recorded_tokens(layer):
                raise kvx.UnsupportedError(
                    f"cannot crop {tokens} tokens: layer {number} has a recurrent state, which "
                    "transformers cannot take back so far"
                )

    def crop(self, tokens: int) -> None:
        for layer in self.layers.values():
            if getattr(layer, "record_past", False) and any(layer.has_previous_state.values()):
                cache_utils.LinearAttentionLayer.crop(layer, -tokens)


def _recorded_tokens(layer: Any) -> int:
    """How many of the newest tokens a layer can undo."""
    if not getattr(layer, "record_past", False):
        return 0
    counts = [
        state.shape[-1] - layer.conv_kernel_size[index]
        for index, state in layer.conv_states.items()
        if state is not None
    ]
    histories = getattr(layer, "recurrent_states_history", {})
    counts += [
        len(histories.get(index, ()))
        for index, state in layer.recurrent_states.items()
        if state is not None
    ]
    return max(min(counts, default=0), 0)

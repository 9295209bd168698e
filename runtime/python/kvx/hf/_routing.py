"""Sends a model's attention to kvx, during the forward passes that are given a kvx cache.

`update` sees no query, and an attention function gets no cache. So `update` only tags the keys
with their layer, and the work is done in the attention function registered here. Keys with no tag
go on to the model's own attention: other threads can use the model meanwhile.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_PREFIX = "kvx_"
_lock = threading.Lock()
# For the id of a config, the threads whose forward passes need it routed.
_users: dict[int, set[int]] = {}


def in_use() -> bool:
    return bool(_users)


def enter(config: Any) -> None:
    with _lock:
        own = config._attn_implementation.removeprefix(_PREFIX)
        _register(own)
        # Not the property, whose setter would reach the configs of other modalities.
        config._attn_implementation_internal = _PREFIX + own
        _users.setdefault(id(config), set()).add(threading.get_ident())


def leave(config: Any) -> None:
    with _lock:
        users = _users.get(id(config), set())
        users.discard(threading.get_ident())
        if not users:
            _users.pop(id(config), None)
            config._attn_implementation_internal = config._attn_implementation.removeprefix(_PREFIX)


class _TracedKeys(NamedTuple):
    keys: torch.Tensor
    kvx_layer: Any


def tag(keys: torch.Tensor, layer: object) -> Any:
    if torch.compiler.is_compiling():  # PyTorch 2.7 cannot trace an attribute set on a tensor
        return _TracedKeys(keys, layer)
    keys.kvx_layer = layer
    return keys


@functools.cache
def _register(own: str) -> None:
    def attention(
        module: Any, query: torch.Tensor, key: torch.Tensor, *arguments: Any, **keywords: Any
    ) -> Any:
        layer = getattr(key, "kvx_layer", None)
        if layer is not None:
            key = key.keys if isinstance(key, _TracedKeys) else key
            out = layer.attend(query, key, arguments[0], own, keywords)
            if out is not None:
                return out, None
        if own == "eager":
            function = sys.modules[type(module).__module__].eager_attention_forward
        else:
            function = ALL_ATTENTION_FUNCTIONS[own]
        unrouted = module if own in ("eager", "sdpa") else _Unrouted(module, own)
        return function(unrouted, query, key, *arguments, **keywords)

    AttentionInterface.register(_PREFIX + own, attention)
    if own in ALL_MASK_ATTENTION_FUNCTIONS:
        AttentionMaskInterface.register(_PREFIX + own, ALL_MASK_ATTENTION_FUNCTIONS[own])


class _Unrouted:
    """A module as it is without kvx. Flash attention picks its kernel by the name in the config."""

    def __init__(self, module: Any, own: str) -> None:
        self._module = module
        self.config = copy.copy(module.config)
        self.config._attn_implementation_internal = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

"""Sends a model's attention to kvx, during the forward passes that are given a kvx cache.

`update` sees no query, and an attention function gets no cache. So `update` only tags the keys
with their layer, and the work is done in the attention function registered here. Keys with no tag
go on to the model's own attention: other threads can use the model meanwhile. A latent is expanded
on the way, which loses any tag, so there the forward pass itself comes along as a keyword.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_PREFIX = "kvx_"
FORWARD_KEYWORD = "kvx_forward"


class Watcher(Protocol):
    """Takes the place of every mask and attention function that one thread calls."""

    def mask(self, **keywords: Any) -> torch.Tensor: ...

    def attend(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Any
    ) -> torch.Tensor: ...


_lock = threading.Lock()
# For the id of a config, the threads whose forward passes need it routed.
_users: dict[int, set[int]] = {}
_watchers: dict[int, Watcher] = {}  # by thread


def enter(configs: Iterable[Any]) -> None:
    with _lock:
        for config in configs:
            own = own_name(config)
            _register(own)
            _choose(config, _PREFIX + own)
            _users.setdefault(id(config), set()).add(threading.get_ident())


def leave(configs: Iterable[Any]) -> None:
    with _lock:
        for config in configs:
            if (users := _users.get(id(config))) is None:
                continue
            users.discard(threading.get_ident())
            if not users:
                del _users[id(config)]
                _choose(config, own_name(config))


def in_use() -> bool:
    """Whether any model is routed, other than for this thread's watcher."""
    return bool(_users) and _watcher() is None


@contextmanager
def watching(configs: Iterable[Any], watcher: Watcher) -> Iterator[None]:
    _watchers[threading.get_ident()] = watcher
    try:
        enter(configs)
        yield
    finally:
        leave(configs)
        del _watchers[threading.get_ident()]


def own_name(config: Any) -> str:
    """The attention implementation that the model has without kvx, such as "sdpa"."""
    return str(config._attn_implementation).removeprefix(_PREFIX)


def eager_function(module: Any) -> Callable[..., Any]:
    """Eager attention is not registered: each model's file has its own."""
    function: Callable[..., Any] = sys.modules[type(module).__module__].eager_attention_forward
    return function


class _TracedKeys(NamedTuple):
    keys: torch.Tensor
    kvx_layer: Any

    def to(self, *arguments: Any, **keywords: Any) -> _TracedKeys:
        """A layer that reads another's cache moves these to its own device."""
        return _TracedKeys(self.keys.to(*arguments, **keywords), self.kvx_layer)


def tag(keys: torch.Tensor, layer: object) -> Any:
    if torch.compiler.is_compiling():  # PyTorch 2.7 cannot trace an attribute set on a tensor
        return _TracedKeys(keys, layer)
    keys.kvx_layer = layer
    return keys


def _choose(config: Any, name: str) -> None:
    # A plain name would reach the configs of other modalities too.
    config._attn_implementation = {"": name} if config.sub_configs else name


def _watcher() -> Watcher | None:
    return None if torch.compiler.is_compiling() else _watchers.get(threading.get_ident())


@functools.cache
def _register(own: str) -> None:
    own_mask = ALL_MASK_ATTENTION_FUNCTIONS.get(own)

    def mask(**keywords: Any) -> Any:
        if (watcher := _watcher()) is not None:
            return watcher.mask(**keywords)
        return None if own_mask is None else own_mask(**keywords)

    def attention(
        module: Any,
        query: torch.Tensor,
        key: Any,
        value: torch.Tensor,
        attention_mask: Any = None,
        *dropout: float,  # which kvpress's wrapper of every attention function passes by position
        **keywords: Any,
    ) -> Any:
        if dropout:
            keywords["dropout"] = dropout[0]
        asked = {**keywords, "attention_mask": attention_mask}
        layer, forward = getattr(key, "kvx_layer", None), keywords.pop(FORWARD_KEYWORD, None)
        if layer is not None:
            key = key.keys if isinstance(key, _TracedKeys) else key
            if (out := layer.attend(query, key, value, asked)) is not None:
                return out, None
        elif (watcher := _watcher()) is not None:
            return watcher.attend(module, query, key, value, asked), None
        elif forward is not None and forward.latent is not None:
            (layer, *states), forward.latent = forward.latent, None
            if (out := layer.attend_to_latent(module, query, *states, asked)) is not None:
                return out, None
        function = eager_function(module) if own == "eager" else ALL_ATTENTION_FUNCTIONS[own]
        unrouted = module if own in ("eager", "sdpa") else _Unrouted(module, own)
        return function(unrouted, query, key, value, attention_mask, **keywords)

    AttentionInterface.register(_PREFIX + own, attention)
    AttentionMaskInterface.register(_PREFIX + own, mask)


class _Unrouted:
    """A module as it is without kvx. Flash attention picks its kernel by the name in the config."""

    def __init__(self, module: Any, own: str) -> None:
        self._module = module
        self.config = copy.copy(module.config)
        _choose(self.config, own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

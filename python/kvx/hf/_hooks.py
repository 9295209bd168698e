"""The forward hooks that begin and end a pass on a kvx cache.

They stay on the model, and on its decoder for callers that go round the model's own, and do nothing
without a kvx cache. The first to run begins the pass, so a compiled `forward` between the two finds
it planned.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from kvx.hf import _routing
from kvx.hf._forward import Forward

_installing = threading.Lock()


class HookedCache(transformers.Cache):
    """What the hooks look for among a pass's arguments, under whatever name."""

    _forward: Forward

    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        raise NotImplementedError

    def _end(self, succeeded: bool) -> None:
        raise NotImplementedError


def install(modules: Iterable[Any]) -> None:
    with _installing:
        for module in modules:
            if isinstance(vars(module).get("__getstate__"), _StateWithoutHooks):
                continue
            before = module.register_forward_pre_hook(_before_forward, with_kwargs=True)
            after = module.register_forward_hook(_after_forward, with_kwargs=True, always_call=True)
            module.__getstate__ = _StateWithoutHooks(module, {before.id, after.id})


class _StateWithoutHooks:
    """Leaves kvx out of a pickle or a copy of the module, so that loading it needs no kvx."""

    def __init__(self, module: Any, hooks: set[int]) -> None:
        self._module, self._hooks = weakref.ref(module), hooks

    def __call__(self) -> dict[str, Any]:
        module: Any = self._module()
        kind: Any = type(module)
        state = dict(kind.__getstate__(module))
        del state["__getstate__"]
        for name, table in state.items():
            if name.startswith("_forward_") and isinstance(table, OrderedDict):
                state[name] = OrderedDict(x for x in table.items() if x[0] not in self._hooks)
        return state


def _cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> HookedCache | None:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, HookedCache):
            return argument
    return None


def _before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = _cache_among(args, kwargs)
    if cache is None:
        # No hook runs after a KeyboardInterrupt, so a pass may have been left routed.
        if not torch.compiler.is_compiling() and _routing.in_use():
            _routing.leave(each.config for each in module.modules() if hasattr(each, "config"))
        return None
    owner = cache._forward.owner
    if owner is not None and owner is not module and cache._forward.layers_done == 0:
        return None
    inputs = dict(kwargs)
    if args:
        inputs.update(zip(list(inspect.signature(type(module).forward).parameters)[1:], args))
    cache._begin(module, inputs)
    return (), inputs


def _after_forward(module: Any, args: Any, kwargs: dict[str, Any], output: object) -> None:
    cache = _cache_among(args, kwargs)
    if cache is not None and cache._forward.owner is module:
        cache._end(succeeded=output is not None)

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
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from kvx.hf import _model, _routing
from kvx.hf._forward import Forward

installing = threading.RLock()
# The attributes in which a model keeps the shims of `attach`, and a decoder its graphs and the
# shim that replays them.
ATTACHED, GRAPHS, REPLAYING = "_kvx_attached", "_kvx_graphs", "_kvx_replaying"


class HookedCache(transformers.Cache):
    """What the hooks look for among a pass's arguments, under whatever name."""

    _forward: Forward

    def _divide(self, module: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        raise NotImplementedError

    def _end(self, succeeded: bool) -> None:
        raise NotImplementedError

    def _join(self, output: Any) -> Any:
        raise NotImplementedError


class Shim:
    """Stands in for one of a module's methods. It does not keep the module alive."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = weakref.ref(module), name
        self.previous = vars(module).get(name)  # None if the class's own method was in use

    def module(self) -> Any:
        return self._module()

    def replaced(self) -> Any:
        module = self.module()
        return self.previous or getattr(type(module), self._name).__get__(module)

    def new_cache(self) -> HookedCache | None:
        return None


def remove_shim(module: Any, name: str, is_meant: Callable[[Shim], bool]) -> None:
    """It may lie under later shims."""
    with installing:
        above, shim = None, vars(module).get(name)
        while isinstance(shim, Shim) and not is_meant(shim):
            above, shim = shim, shim.previous
        if not isinstance(shim, Shim):
            return
        if above is not None:
            above.previous = shim.previous
        elif shim.previous is None:
            del vars(module)[name]
        else:
            vars(module)[name] = shim.previous


def attached_shim(model: Any) -> Shim | None:
    """That of the latest `attach`. The caller may since have wrapped `generate` around it."""
    shims = vars(model).get(ATTACHED)
    return shims[-1] if shims else None


def install(modules: Iterable[Any]) -> None:
    with installing:
        for module in modules:
            if isinstance(vars(module).get("__getstate__"), _StateWithoutHooks):
                continue
            before = module.register_forward_pre_hook(_before_forward, with_kwargs=True)
            # It goes first, so that the caller's own hooks see the pieces' outputs joined.
            after = module.register_forward_hook(
                _after_forward, with_kwargs=True, always_call=True, prepend=True
            )
            module.__getstate__ = _StateWithoutHooks(module, {before.id, after.id})


class _StateWithoutHooks:
    """Leaves kvx out of a pickle or a copy of the module, so that loading it needs no kvx."""

    def __init__(self, module: Any, hooks: set[int]) -> None:
        self._module, self._hooks = weakref.ref(module), hooks

    def __call__(self) -> dict[str, Any]:
        module: Any = self._module()
        kind: Any = type(module)
        state = dict(kind.__getstate__(module))
        for name in ("__getstate__", ATTACHED, GRAPHS, REPLAYING):
            state.pop(name, None)
        for name, value in list(state.items()):
            if name.startswith("_forward_") and isinstance(value, OrderedDict):
                state[name] = OrderedDict(x for x in value.items() if x[0] not in self._hooks)
            while isinstance(state.get(name), Shim):
                if (previous := state.pop(name).previous) is not None:
                    state[name] = previous
        return state


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> HookedCache | None:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, HookedCache):
            return argument
    return None


@torch.compiler.disable
def _attached_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that give a pass with `labels` the cache that `attach` has set, if any."""
    model = _model.unwrap(module)
    shim = attached_shim(model)
    has_own = any(isinstance(each, transformers.Cache) for each in (*args, *kwargs.values()))
    if shim is None or has_own:
        return {}
    return {_model.cache_keyword(model): shim.new_cache(), "use_cache": True}


def _before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("labels") is not None and not module.training:
        kwargs = {**kwargs, **_attached_cache(module, args, kwargs)}
    cache = cache_among(args, kwargs)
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
    cache._forward.is_compiled = torch.compiler.is_compiling()
    inputs = cache._divide(module, inputs)
    if isinstance(module, transformers.PreTrainedModel):  # and not PEFT's wrapper of one
        cache._begin(module, inputs)
    return (), inputs


def _after_forward(module: Any, args: Any, kwargs: dict[str, Any], output: object) -> Any:
    cache = cache_among(args, kwargs)
    if cache is None:
        return None
    if cache._forward.owner is module:
        cache._end(succeeded=output is not None)
    split = cache._forward.split
    return cache._join(output) if split is not None and split.module is module else None

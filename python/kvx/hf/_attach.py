"""Gives every `generate` call of a model a kvx cache."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from typing import Any

import torch
import transformers

import kvx
from kvx.hf import _hooks, _model
from kvx.hf._cache import Cache
from kvx.hf._graphs import Stats

_MOST_IDLE_POOLS = 2


class Attachment:
    """What `attach` returns. As a context manager, it detaches at the block's end."""

    def __init__(self, model: torch.nn.Module, spec: Any, options: dict[str, Any]) -> None:
        self._given = weakref.ref(model)
        self._model = weakref.ref(_model.unwrap(model))
        self._spec, self._options = spec, options
        self._lock = threading.Lock()
        self._placement = _placement_of(_model.unwrap(model))
        self._pools = [Cache(model, spec, **options)]  # an empty cache in each
        self._stats: list[Stats] = []
        self.library = self._pools[0].library

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def cache(self) -> Cache:
        """A new, empty cache, in a pool that no other cache is using."""
        model = self._given() or self._model()
        if model is None:
            raise kvx.InvalidStateError("the model has been freed")
        with self._lock:
            if (placement := _placement_of(_model.unwrap(model))) != self._placement:
                self._placement, self._pools = placement, []
            idle = [pool for pool in self._pools if not pool._has_relatives()]
            for pool in idle[_MOST_IDLE_POOLS:]:
                self._pools.remove(pool)
            if not idle:
                idle = [Cache(model, self._spec, **self._options)]
                self._pools += idle
                self.library = idle[0].library
            return idle[0]._sibling()

    def stats(self) -> list[Stats]:
        """Those of the latest `generate` call's cache, as that call ended."""
        return self._stats

    def detach(self) -> None:
        """Restores the model's `generate`, and lets go of the pools."""
        if (model := self._model()) is not None:
            _hooks.remove_shim(
                model, "generate", lambda shim: getattr(shim, "attachment", 0) is self
            )
            shims = vars(model).pop(_hooks.ATTACHED, ())
            if others := tuple(shim for shim in shims if shim.attachment is not self):
                vars(model)[_hooks.ATTACHED] = others
        self._pools = []


class _Generate(_hooks.Shim):
    def __init__(self, model: Any, attachment: Attachment) -> None:
        super().__init__(model, "generate")
        self.attachment = attachment
        self.__signature__ = inspect.signature(model.generate)
        self.__doc__ = model.generate.__doc__

    def new_cache(self) -> Cache:
        return self.attachment.cache()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generate = self.replaced()
        if _hooks.attached_shim(self.module()) is not self:
            return generate(*args, **kwargs)
        keywords = ("past_key_values", _model.cache_keyword(self.module()))
        if any(kwargs.get(name) is not None for name in (*keywords, "cache_implementation")):
            return generate(*args, **kwargs)
        cache = self.attachment.cache()
        kwargs = {name: value for name, value in kwargs.items() if name not in keywords}
        kwargs[keywords[1]] = cache
        # A checkpoint's own settings give way, since attaching is the later choice.
        given = [*args[1:2], kwargs.get("generation_config"), self.module().generation_config]
        settings = [each for each in given if each is not None]
        if any(each.cache_implementation for each in settings):
            kwargs["cache_implementation"] = None
        if any(each.use_cache is False for each in settings):
            kwargs.setdefault("use_cache", True)
        output = None
        try:
            output = generate(*args, **kwargs)
            self.attachment._stats = cache.stats()
            return output
        finally:
            # The collector may be slow to free it, and the next call needs the pool.
            if not isinstance(output, transformers.utils.ModelOutput):
                cache._retire()


def attach(
    model: torch.nn.Module, spec: str | os.PathLike[str] | kvx.Library = "kvx", **options: Any
) -> Attachment:
    """Has `generate`, pipelines and passes with `labels` use a new kvx cache each.

    The arguments are those of `kvx.hf.Cache`. A cache that is passed by hand still wins.
    """
    attachment = Attachment(model, spec, options)
    inner = _model.unwrap(model)
    if not hasattr(inner, "generate"):
        raise kvx.InvalidArgumentError(f"{type(inner).__name__} has no generate to attach to")
    inner.generate = shim = _Generate(inner, attachment)
    vars(inner)[_hooks.ATTACHED] = (*vars(inner).get(_hooks.ATTACHED, ()), shim)
    return attachment


def detach(model: torch.nn.Module) -> None:
    """Undoes every `attach` of the model."""
    while isinstance(shim := _hooks.attached_shim(_model.unwrap(model)), _Generate):
        shim.attachment.detach()


def attachment_of(model: torch.nn.Module) -> Attachment:
    shim = _hooks.attached_shim(_model.unwrap(model))
    if not isinstance(shim, _Generate):
        raise kvx.InvalidArgumentError("give a kvx cache, or first call kvx.hf.attach(model)")
    return shim.attachment


def _placement_of(model: Any) -> object:
    """A pipeline, for one, moves its model."""
    return [(weight.device, weight.dtype) for weight in model.parameters()]

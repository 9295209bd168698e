"""Tells whether a saved cache came from this model, by a few values of each of its weights.

A hash would not do, since the same checkpoint may be loaded in another type.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch

import kvx

_VALUES = 8  # of each weight
_NAMES, _SAMPLES = "model.names", "model.samples"
_ROUNDING = 2**-7  # twice that of bf16


def describe(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    adapted = (part for part in model.modules() if getattr(part, "disable_adapters", 0) is False)
    return {
        "type": config.model_type,
        "dtype": str(model.dtype),
        "RoPE": _ropes(config),
        "set of active adapters": sorted(
            {name for part in adapted for name in part.active_adapters}
        ),
    }


def _ropes(config: Any) -> list[str]:
    """Each kind of layer's, in words that do not depend on the version of transformers."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    ropes = [each for each in given.values() if isinstance(each, dict)] or [given]
    if ropes == [given] and (local := getattr(config, "rope_local_base_freq", None)):
        ropes.append({"rope_theta": local})
    words = set()
    for rope in ropes:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        base = rope.get("rope_theta") or getattr(config, "rope_theta", None) or 0
        words.add(f"{kind} with base {base:.9g} and factor {rope.get('factor') or 1:.9g}")
    return sorted(words)


def _samples(model: Any) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Weights that are offloaded cannot be read, and are left out."""
    for name, weight in model.named_parameters():
        if not weight.is_meta and weight.numel():
            places = (
                torch.arange(_VALUES, device=weight.device) * (weight.numel() - 1) // (_VALUES - 1)
            )
            values = (
                weight.detach()[torch.unravel_index(places, weight.shape)]
                if weight.ndim
                else weight.detach().expand(_VALUES)
            )
            yield zlib.crc32(name.encode()), name, values.float().cpu()


def sample(model: Any) -> dict[str, torch.Tensor]:
    keys, _, values = zip(*_samples(model))
    return {_NAMES: torch.tensor(keys, device="cpu"), _SAMPLES: torch.stack(values)}


def require_same(model: Any, described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    own = describe(model)
    for name in ("type", "RoPE", "set of active adapters"):
        if described[name] != own[name]:
            raise _another(f"its {name} was {described[name]}, and this model's is {own[name]}")
    tolerance = 0 if described["dtype"] == own["dtype"] else _ROUNDING
    if tensors[_SAMPLES].shape != (len(tensors[_NAMES]), _VALUES):
        raise ValueError(f"{_SAMPLES} has the wrong shape")
    saved = dict(zip(tensors[_NAMES].tolist(), tensors[_SAMPLES].float()))
    # Another version of transformers may name some of the weights otherwise.
    common = [(name, values, saved[key]) for key, name, values in _samples(model) if key in saved]
    if not common:
        raise _another("no weight has the same name")
    for name, now, then in common:
        if not (now - then).abs().max() <= tolerance * then.abs().max():
            raise _another(f"the weights of {name} differ")


def _another(difference: str) -> kvx.IncompatibleError:
    return kvx.IncompatibleError(f"it was saved from another model: {difference}")

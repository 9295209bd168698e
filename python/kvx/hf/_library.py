"""Compiles a library for a model, and holds any library against how the model attends."""

from __future__ import annotations

import math
from typing import Any

import kvx
from kvx._compile import best_targets
from kvx.hf import _model
from kvx.hf._attention import Attention
from kvx.hf._trial import Decoder


def library_for(
    model: Any, decoder: Decoder, spec: Any, devices: list[kvx.Device], overrides: dict[str, Any]
) -> kvx.Library:
    if not isinstance(spec, kvx.Library):
        library = _compile(model, decoder, spec, devices, overrides)
    elif overrides:
        raise kvx.InvalidArgumentError(f"a compiled library takes no {', '.join(overrides)}")
    else:
        library = spec
    _check(library, decoder, scale_was_asked_for=overrides.get("scale") is not None)
    return library


def same_number(a: float | None, b: float | None) -> bool:
    """A library holds its numbers in fp32, and None stands for 0."""
    return abs((a or 0) - (b or 0)) <= 1e-6 * (a or 0)


def _compile(
    model: Any, decoder: Decoder, spec: Any, devices: list[kvx.Device], overrides: dict[str, Any]
) -> kvx.Library:
    layers = [decoder.attentions.get(number) for number in range(decoder.layers)]
    first = decoder.attentions[decoder.order[0]]
    geometry = {
        "kvx_model": 1,
        "q_heads": first.q_heads,
        "head_dim": first.key_dim,
        "dtype": _model.checkpoint_type(model, decoder),
        "latent": decoder.is_latent,
        "layers": [None if layer is None else _stated(layer) for layer in layers],
    }
    vulkan = [device for device in devices if device.id.startswith("vulkan:")]
    defaults: dict[str, Any] = {"target": best_targets(devices), "for_device": vulkan}
    try:
        return kvx.compile(spec, model=geometry, **{**defaults, **overrides})
    except kvx.CommandError as error:
        origin, _, reason = str(error).partition(": ")
        if origin == "config":  # the geometry is past kvx's limits
            raise _model.refusal(model, reason) from None
        raise


def _stated(layer: Attention) -> dict[str, object]:
    has_usual_scale = not layer.is_latent and math.isclose(layer.scale, layer.key_dim**-0.5)
    return {
        "q_heads": layer.q_heads,
        "kv_heads": layer.kv_heads,
        "head_dim": layer.key_dim,
        "value_dim": layer.value_dim,
        "sinks": layer.has_sinks,
        "sliding_window": layer.sliding_window,
        "chunk": layer.chunk,
        "scale": None if has_usual_scale else layer.scale,
        "softcap": layer.softcap,
    }


def _check(library: kvx.Library, decoder: Decoder, scale_was_asked_for: bool) -> None:
    def require_same(subject: str, noun: str, model: float | None, cache: float | None) -> None:
        if model != cache and not (noun in ("soft cap", "scale") and same_number(model, cache)):
            raise kvx.UnsupportedError(
                f"{subject}'s {noun} is {model or 'none'}, but the library's is {cache or 'none'}; "
                "kvx.hf.Cache(model, spec) takes it from the model, and needs no override"
            )

    if library.layers != decoder.layers:
        raise kvx.InvalidArgumentError(
            f"the library has {library.layers} layers, the model {decoder.layers}"
        )
    if unlike := set(library.cached_layers) ^ set(decoder.attentions):
        owner = "the model" if min(unlike) in decoder.attentions else "the library"
        raise kvx.InvalidArgumentError(f"layer {min(unlike)} has a KV cache only in {owner}")
    for index, layer in decoder.attentions.items():
        info, subject = library.layer(index), f"layer {index}"
        for field in ("q_heads", "kv_heads", "key_dim", "value_dim", "chunk"):
            require_same(subject, field, getattr(layer, field), getattr(info, field))
        require_same(
            subject, "latent", layer.is_latent * layer.value_dim, info.query_dim - info.key_dim
        )
        require_same(subject, "sliding window", layer.sliding_window, info.sliding_window)
        require_same(subject, "soft cap", layer.softcap, info.softcap)
        sinks = (layer.q_heads * layer.has_sinks, layer.q_heads * info.has_sinks)
        require_same(subject, "number of sink logits", *sinks)
        if scale_was_asked_for:  # Otherwise the layer's own scale goes into its queries.
            require_same(subject, "scale", layer.scale, info.scale)

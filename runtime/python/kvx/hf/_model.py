"""What kvx needs to know of a transformers model, and which models it refuses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

import kvx


def unwrap(model: torch.nn.Module) -> Any:
    """The transformers model itself, inside any wrapper of PEFT or torch.compile."""
    if isinstance(model, torch.nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise kvx.InvalidArgumentError(f"model is a {type(model).__name__}, not a transformers model")


def attention_modules(model: Any) -> list[Any]:
    """Each layer's attention, in order. Refuses a model whose cache kvx cannot be."""
    config = model.config.get_text_config()

    def refuse(reason: str) -> kvx.UnsupportedError:
        return kvx.UnsupportedError(f"kvx cannot serve {type(model).__name__}: {reason}")

    if getattr(config, "kv_lora_rank", None):
        raise refuse("it keeps DeepSeek's latent cache (MLA), not keys and values")
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise refuse("it uses cross-attention")
    if not model._supports_attention_backend:
        raise refuse("its attention does not go through transformers' AttentionInterface")
    modules = [
        module
        for module in model.modules()
        if hasattr(module, "is_causal")
        and getattr(module, "layer_idx", None) is not None
        and getattr(module, "config", None) is config
    ]
    if [module.layer_idx for module in modules] != list(range(config.num_hidden_layers)):
        raise refuse("not every layer has one attention with a cache of keys and values")
    if getattr(config, "num_kv_shared_layers", 0):
        raise refuse("its layers share their keys and values")
    if not all(module.is_causal for module in modules) or not getattr(config, "is_causal", True):
        raise refuse("its attention is not causal")
    return modules


def containers(model: Any, attention: torch.nn.Module) -> list[Any]:
    """The model, and the models within it down to its decoder."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [module for module in models if attention in module.modules()]


def device_of(attention: torch.nn.Module) -> torch.device:
    """Where a layer runs, which for one that accelerate has offloaded is not where it lies."""
    owner = next(m for m in attention.modules() if list(m.parameters(recurse=False)))
    executing = getattr(getattr(owner, "_hf_hook", None), "execution_device", None)
    return next(owner.parameters()).device if executing is None else torch.device(executing)


def check_attention(
    library: kvx.Library, layer: int, own: str, arguments: Mapping[str, Any]
) -> None:
    """Holds what the model asks of its attention function against what was compiled."""
    info = library.layer(layer)
    compiled = {
        "scaling": info.scale,
        "sliding_window": info.sliding_window,
        "softcap": info.softcap,
    }
    if arguments.get("scaling") is None:
        # A model's eager attention has its own scale; the shared ones have the usual default.
        scale = info.scale if own == "eager" else library.key_dim**-0.5
        arguments = {**arguments, "scaling": scale}
    for name, value in compiled.items():
        # Some models leave the window to the mask.
        if name in arguments and not math.isclose(arguments[name] or 0, value or 0, rel_tol=1e-6):
            override = f"{name.replace('scaling', 'scale')}={arguments[name] or 0}"
            raise kvx.UnsupportedError(
                f"layer {layer} attends with {name} {arguments[name]}, but the cache has {value}; "
                f"pass {override} if every layer does"
            )
    if (arguments.get("s_aux") is not None) != info.has_sinks:
        raise kvx.UnsupportedError(f"layer {layer} and the cache differ on sink logits (s_aux)")
    for name in ("position_bias", "alibi", "head_mask"):
        if arguments.get(name) is not None:
            raise kvx.UnsupportedError(f"layer {layer} attends with {name}, which kvx does not")


def rotary_switch(config: Any) -> int | None:
    """The length past which a LongRoPE model rotates its keys differently."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return None
    name = "original_max_position_embeddings"
    length: int = rope.get(name) or getattr(config, name, config.max_position_embeddings)
    return length

"""What kvx needs to know of a transformers model, and which models it refuses."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

import kvx
from kvx.hf import _routing, _trial
from kvx.hf._errors import NotServableError
from kvx.hf._trial import Decoder

# Each model's last trial, with the settings under which it ran.
_trials: weakref.WeakKeyDictionary[Any, tuple[object, Decoder]] = weakref.WeakKeyDictionary()
_trial_lock = threading.Lock()  # a trial changes PyTorch's and the model's state, and restores it


def unwrap(model: torch.nn.Module) -> Any:
    """The transformers model itself, inside any wrapper of PEFT or torch.compile."""
    if isinstance(model, torch.nn.Module):
        for module in model.modules():
            adapter = getattr(module, "active_peft_config", None)
            if getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
                raise refusal(module, "prefix tuning puts a cache of its own in the place of kvx's")
            if isinstance(module, PreTrainedModel):
                return module
    raise kvx.InvalidArgumentError(f"model is a {type(model).__name__}, not a transformers model")


def refusal(model: Any, reason: object) -> kvx.UnsupportedError:
    return kvx.UnsupportedError(f"kvx cannot serve {type(model).__name__}: {reason}")


def decoder_of(model: Any) -> Decoder:
    """How each layer attends. Refuses a model whose cache kvx cannot be."""
    config = model.config.get_text_config()
    # A trial of a few tokens of text cannot show these two.
    crosses = (
        getattr(config, key, None) for key in ("add_cross_attention", "cross_attention_layers")
    )
    if model.config.is_encoder_decoder or any(crosses):
        raise refusal(model, "it uses cross-attention")
    if getattr(config, "index_topk", None):
        raise refusal(model, "it attends only to the tokens that a trained indexer selects")
    with _trial_lock:
        settings = _settings(model)
        if model not in _trials or _trials[model][0] != settings:
            try:
                _trials[model] = settings, _trial.run(model, device_of(model))
            except NotServableError as reason:
                raise refusal(model, reason) from reason.__cause__
        decoder = _trials[model][1]
    for module, number in decoder.readers:
        if device_of(module) != device_of(decoder.modules[number]):
            raise refusal(
                model,
                f"a layer on {device_of(module)} reads the cache of layer {number}, which is on "
                "another device; give them one device in the device_map",
            )
    return decoder


def _settings(model: Any) -> object:
    """What a user may change between two caches, and attention may depend on."""
    config = model.config.get_text_config()
    numbers = [
        (id(module), [value for value in vars(module).values() if type(value) in (int, float)])
        for module in model.modules()
    ]
    return config.to_dict(), _routing.own_name(config), numbers


def containers(model: Any, attention: torch.nn.Module) -> list[Any]:
    """The model, and the models within it down to its decoder."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [module for module in models if attention in module.modules()]


def device_of(module: torch.nn.Module) -> torch.device:
    """Where a module runs, which for one that accelerate has offloaded is not where it lies."""
    owner = next(m for m in module.modules() if list(m.parameters(recurse=False)))
    executing = getattr(getattr(owner, "_hf_hook", None), "execution_device", None)
    return next(owner.parameters()).device if executing is None else torch.device(executing)


def checkpoint_type(model: Any, decoder: Decoder) -> str:
    """The model's 16-bit type; for a wider model, the one that its weights were saved in."""
    if model.dtype in (torch.float16, torch.bfloat16):
        return "bf16" if model.dtype == torch.bfloat16 else "f16"
    # Loading overwrites the config's type, but weights that were bf16 still round to themselves.
    matrices = (weight for module in (decoder.first_module, model) for weight in _matrices(module))
    weight = next(matrices, None)
    is_bf16 = weight is not None and torch.equal(weight.bfloat16().to(weight.dtype), weight)
    return "bf16" if is_bf16 else "f16"


def _matrices(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Its layers' weights, fetched from wherever accelerate has put them."""
    for part in module.modules():
        weight = dict(part.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.ndim != 2 or not weight.is_floating_point():
            continue
        offloaded = getattr(getattr(part, "_hf_hook", None), "weights_map", None)
        if not weight.is_meta:
            yield weight
        elif offloaded is not None:
            yield offloaded["weight"]


def cache_keyword(model: Any) -> str:
    """The name under which a model takes its cache, which transformers has changed."""
    parameters = inspect.signature(type(unwrap(model)).forward).parameters.values()
    return next(each.name for each in parameters if "Cache" in str(each.annotation))


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(type(unwrap(model)).forward).parameters


def tokens_of(inputs: dict[str, Any]) -> torch.Tensor:
    """A pass's ids, or else its embeddings."""
    ids = inputs.get("input_ids")
    return inputs["inputs_embeds"] if ids is None else ids


def adapter_wrappers(model: torch.nn.Module) -> list[Any]:
    """PEFT's wrapper goes round the model's hooks. One that adds tokens of its own is left out."""
    config = getattr(model, "active_peft_config", None)
    is_wrapper = config is not None and not isinstance(model, PreTrainedModel)
    return [model] if is_wrapper and not getattr(config, "is_prompt_learning", False) else []


def rotary_switch(config: Any) -> int | None:
    """The length past which a LongRoPE model rotates its keys differently."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return None
    name = "original_max_position_embeddings"
    length: int = rope.get(name) or getattr(config, name, config.max_position_embeddings)
    return length

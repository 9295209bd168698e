"""Learns how a model attends by watching it take a few tokens, or finds why kvx cannot serve it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from kvx.hf import _attention, _routing
from kvx.hf._attention import Attention, MaskRule, NotServableError

_TOKENS = 3
_HIDDEN = -1024.0  # times its number, what a mask of the trial holds for a hidden token
_KEYS_AND_VALUES = {"keys", "values", "key_cache", "value_cache"}
_SAME_IN_EVERY_LAYER = {
    "q_heads": "query heads",
    "kv_heads": "KV heads",
    "key_dim": "key channels",
    "value_dim": "value channels",
    "has_sinks": "sink logits",
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """What a trial found. Each tuple but `configs` has one entry for each layer."""

    attentions: tuple[Attention, ...]
    modules: tuple[Any, ...]
    configs: tuple[Any, ...]  # through which the layers choose their mask and attention functions


@dataclasses.dataclass
class _Call:
    module: Any
    keys: torch.Tensor
    values: torch.Tensor
    attention: Attention | NotServableError


class _Watcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.calls: list[_Call] = []
        self.configs: dict[int, Any] = {}
        self._rules: dict[float, MaskRule] = {}

    def mask(self, **keywords: Any) -> torch.Tensor:
        """A causal mask that tells its rule by its values, which survive a copy to a device."""
        hidden = _HIDDEN * (len(self._rules) + 1)
        self._rules[hidden] = keywords["mask_function"]
        self.configs[id(keywords["config"])] = keywords["config"]
        shape = (1, 1, keywords["kv_length"], keywords["kv_length"])
        return torch.full(shape, hidden, dtype=keywords["dtype"]).triu(1).to(self._device)

    def attend(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keywords: Any
    ) -> torch.Tensor:
        self.configs[id(module.config)] = module.config
        attention: Attention | NotServableError
        try:
            rule = self._rule_of(keywords["attention_mask"], module, keywords)
            attention = _attention.observe(module, q, k, v, keywords, rule)
        except NotServableError as reason:
            attention = reason
        self.calls.append(_Call(module, k, v, attention))
        return v.new_ones((q.shape[0], q.shape[2], q.shape[1], v.shape[-1]))

    def _rule_of(self, mask: Any, module: Any, keywords: Mapping[str, Any]) -> MaskRule | None:
        if torch.is_tensor(mask):
            visible = mask if mask.dtype == torch.bool else mask == 0
            # A first prompt may see all of itself, as PaliGemma's does.
            is_plain = visible.all() or torch.equal(visible, torch.ones_like(visible).tril())
            if mask.ndim != 4 or not is_plain:
                raise NotServableError("adds a bias to its logits, or has a mask of its own kind")
            if (rule := self._rules.get(mask[0, 0, 0, -1].item())) is not None:
                return rule
        if getattr(module.config, "sliding_window", None) and "sliding_window" not in keywords:
            raise NotServableError("makes its own mask, so kvx cannot see its sliding window")
        return None


def run(model: Any, device: torch.device) -> Decoder:
    watcher = _Watcher(device)
    configs = {
        id(config): config
        for module in model.modules()
        if getattr(config := getattr(module, "config", None), "_attn_implementation", None)
    }
    ids = torch.arange(_TOKENS, device=device)[None] + 3
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with _leaving_no_trace(model), _routing.watching(configs.values(), watcher):
        try:
            output = model(**inputs, use_cache=True, return_dict=True)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise NotServableError(
                f"a trial pass of {_TOKENS} tokens raised {reason}; if a hook of yours did that, "
                "make the model's first cache before adding the hook"
            ) from error
    layers = _cache_layers(watcher.calls, output)
    attentions = tuple(
        _attention_of(index, watcher.calls, layers) for index in range(len(watcher.calls))
    )
    if any(_holds_tensors(vars(layer)) for layer in layers[len(attentions) :]):
        raise NotServableError("not every layer attends through transformers' AttentionInterface")
    _check_geometry(attentions)
    modules = tuple(call.module for call in watcher.calls)
    return Decoder(attentions, modules, tuple(watcher.configs.values()))


@contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """No dropout draws random numbers, nothing is compiled, and what models remember stays."""
    training = [module for module in model.modules() if module.training]
    # Qwen2-VL, for one, keeps the positions of its last prompt.
    states = [
        (vars(module), dict(vars(module)))
        for module in model.modules()
        if isinstance(module, transformers.PreTrainedModel)
    ]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for state, before in states:
            state.update(before)
        for module in training:
            module.training = True


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return bool(torch.is_tensor(value) and value.ndim > 1 and value.numel() > 0)


def _cache_layers(calls: list[_Call], output: Any) -> list[Any]:
    """The layers of the cache that the model made for itself, which may hold nothing else."""
    # Some caches are of no class of transformers'.
    cache = next((x for x in output.values() if type(x).__name__.endswith("Cache")), None)
    if cache is None:
        if calls and isinstance(reason := calls[0].attention, NotServableError):
            raise NotServableError(f"layer 0 {reason}")
        raise NotServableError("it returns no cache of transformers' kind for kvx to replace")
    cache = getattr(cache, "self_attention_cache", cache)
    layers = list(getattr(cache, "layers", ()))
    holders = [*((f"layer {index}", layer) for index, layer in enumerate(layers)), ("it", cache)]
    for name, holder in holders:
        kept = {field for field, value in vars(holder).items() if _holds_tensors(value)}
        if others := sorted(kept - _KEYS_AND_VALUES):
            raise NotServableError(
                f"{name} keeps {' and '.join(others)}, and kvx holds only keys and values"
            )
    if not calls:
        raise NotServableError("its attention does not go through transformers' AttentionInterface")
    return layers


def _attention_of(index: int, calls: list[_Call], layers: list[Any]) -> Attention:
    """The layers must attend in the cache's order, each to the very keys and values it cached."""

    def holds(layer: Any, name: str) -> bool:
        used, held = getattr(call, name), getattr(layer, name, None)
        if held is None or not _holds_tensors(held) or used.shape[2] != _TOKENS:
            return False
        return bool(torch.equal(used[:, :, -held.shape[2] :], held.to(used.device)))

    call = calls[index]
    holders = [number for number, layer in enumerate(layers) if holds(layer, "keys")]
    if isinstance(call.attention, NotServableError):
        reason = str(call.attention)
    elif holders and holders[-1] < index:
        reason = f"shares the keys and values of layer {holders[-1]}"
    elif holders and index not in holders:
        reason = f"uses the cache's layer {holders[-1]}, out of order"
    elif not holders or not holds(layers[index], "values"):
        reason = "changes its keys or values between the cache and attention"
    else:
        # Moshi, for one, leaves its window to the standard cache.
        window = call.attention.sliding_window or getattr(layers[index], "sliding_window", None)
        return dataclasses.replace(call.attention, sliding_window=window or None)
    raise NotServableError(f"layer {index} {reason}")


def _check_geometry(attentions: tuple[Attention, ...]) -> None:
    for index, attention in enumerate(attentions):
        for field, noun in _SAME_IN_EVERY_LAYER.items():
            first, this = getattr(attentions[0], field), getattr(attention, field)
            if this != first:
                raise NotServableError(
                    f"layers 0 and {index} differ in their {noun} ({first} and {this}), "
                    "which kvx needs to be the same in every layer"
                )

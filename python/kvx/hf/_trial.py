"""Learns how a model attends by watching it take a few tokens, or finds why kvx cannot serve it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from kvx.hf import _attention, _latent, _recurrent, _routing
from kvx.hf._attention import Attention
from kvx.hf._errors import NotServableError
from kvx.hf._mask_rules import MaskRule

_TOKENS = 3
_HIDDEN = -1024.0  # times its number, what a mask of the trial holds for a hidden token
_KEYS_AND_VALUES = {"keys", "values", "key_cache", "value_cache", "shared_layers"}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """What a trial found. Layers have the model's own numbers."""

    layers: int
    # These two are of the layers with a KV cache.
    attentions: Mapping[int, Attention]
    modules: Mapping[int, Any]
    order: tuple[int, ...]  # for each call of attention, the layer whose cache it reads
    readers: tuple[tuple[Any, int], ...]  # the modules that read another layer's, and its number
    recurrent: tuple[int, ...]  # the layers with a state that transformers' own cache keeps
    configs: tuple[Any, ...]  # through which the layers choose their mask and attention functions

    @property
    def first_module(self) -> Any:
        return self.modules[self.order[0]]

    @property
    def is_latent(self) -> bool:
        return self.attentions[self.order[0]].is_latent


@dataclasses.dataclass
class _Call:
    module: Any
    keys: torch.Tensor
    values: torch.Tensor
    attention: Attention | NotServableError
    gets_forward: bool  # the keyword by which a latent's layer is found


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
        self.calls.append(_Call(module, k, v, attention, _routing.FORWARD_KEYWORD in keywords))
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
    if is_latent := bool(getattr(model.config.get_text_config(), "kv_lora_rank", None)):
        inputs[_routing.FORWARD_KEYWORD] = True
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
    order: list[int] = []
    owners: dict[int, _Call] = {}
    if is_latent and len(held := list(filter(_holds_keys, layers))) == len(watcher.calls):
        with _leaving_no_trace(model):
            watcher.calls = list(map(_as_latent, watcher.calls, held))
    for call in watcher.calls:
        order.append(_layer_read_by(call, layers, owners))
        owners.setdefault(order[-1], call)
    if any(_holds_keys(layer) for number, layer in enumerate(layers) if number not in owners):
        raise NotServableError("not every layer attends through transformers' AttentionInterface")
    # A standard cache may have more layers for keys than the model uses.
    used = [n for n, layer in enumerate(layers) if n in owners or not _recurrent.is_for_keys(layer)]
    return Decoder(
        layers=max(used[-1] + 1, len(order)),
        attentions={n: _attention_of(call, layers[n]) for n, call in owners.items()},
        modules={number: call.module for number, call in owners.items()},
        order=tuple(order),
        readers=tuple((c.module, n) for c, n in zip(watcher.calls, order) if c is not owners[n]),
        recurrent=tuple(n for n, layer in enumerate(layers) if _recurrent.has_state(layer)),
        configs=tuple(watcher.configs.values()),
    )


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
    """The layers of the cache that the model made for itself, and that kvx can stand in for."""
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
        if type(cache) is transformers.DynamicCache and _recurrent.is_known(holder):
            continue
        if others := sorted(kept - _KEYS_AND_VALUES):
            raise NotServableError(
                f"{name} keeps {' and '.join(others)}, and kvx holds only keys and values"
            )
    if not calls:
        if any(map(_recurrent.has_state, layers)) and not any(map(_holds_keys, layers)):
            raise NotServableError("no layer has a KV cache")
        raise NotServableError("its attention does not go through transformers' AttentionInterface")
    return layers


def _holds_keys(layer: Any) -> bool:
    return any(_holds_tensors(getattr(layer, name, None)) for name in _KEYS_AND_VALUES)


def _as_latent(call: _Call, layer: Any) -> _Call:
    """The call as it would be if the model attended to what its cache's layer holds."""
    if isinstance(call.attention, NotServableError):
        return call
    if torch.equal(call.keys, layer.keys):
        raise NotServableError(
            f"transformers {transformers.__version__} caches its latent attention (MLA) expanded, "
            "which hides the latent; upgrade transformers"
        )
    if not (call.gets_forward and _latent.is_expansion(call.module, layer, call.keys, call.values)):
        raise NotServableError("its latent attention (MLA) is of a kind that kvx cannot absorb")
    dims = {"key_dim": layer.values.shape[-1], "value_dim": layer.keys.shape[-1]}
    attention = dataclasses.replace(call.attention, kv_heads=1, is_latent=True, **dims)
    return _Call(call.module, layer.keys, layer.values, attention, gets_forward=True)


def _layer_read_by(call: _Call, layers: list[Any], owners: Mapping[int, _Call]) -> int:
    """Each call must attend to the very keys and values of the next layer, or of an earlier one."""

    def holds(layer: Any, name: str) -> bool:
        used, held = getattr(call, name), getattr(layer, name, None)
        if held is None or not _holds_tensors(held) or used.shape[2] != _TOKENS:
            return False
        return bool(torch.equal(used[:, :, -held.shape[2] :], held.to(used.device)))

    waiting = (n for n, layer in enumerate(layers) if n not in owners and _holds_keys(layer))
    due = next(waiting, len(layers))
    holders = [number for number, layer in enumerate(layers) if holds(layer, "keys")]
    number = due if due in holders or not holders else holders[-1]
    if isinstance(call.attention, NotServableError):
        reason = str(call.attention)
    elif not holders or not holds(layers[number], "values"):
        reason = "changes its keys or values between the cache and attention"
    elif number != due and number not in owners:
        reason = f"uses the cache's layer {number}, out of order"
    elif number != due and call.attention != owners[number].attention:
        reason = f"shares the keys and values of layer {number}, but attends to them otherwise"
    else:
        return number
    raise NotServableError(f"layer {getattr(call.module, 'layer_idx', None) or due} {reason}")


def _attention_of(call: _Call, layer: Any) -> Attention:
    assert isinstance(call.attention, Attention)
    if call.attention.chunk:
        return call.attention
    # Moshi, for one, leaves its window to the standard cache.
    window = call.attention.sliding_window or getattr(layer, "sliding_window", None)
    return dataclasses.replace(call.attention, sliding_window=window or None)

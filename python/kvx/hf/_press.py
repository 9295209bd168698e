"""Lets a press of kvpress choose the tokens of a first prompt.

A press is a forward hook on each attention module, which cuts a standard cache's tensors or marks
tokens to be masked. Here it gets a standard cache of that one layer. What it leaves becomes the
hints of the policy `marked`, and only then are the tokens stored.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
import transformers

import kvx
from kvx.hf._forward import Forward
from kvx.hf._trial import Decoder

POLICY = "marked"


def check(press: Any, decoder: Decoder) -> None:
    name = type(press).__name__
    if not hasattr(press, "forward_hook"):
        raise kvx.InvalidArgumentError(f"press is a {name}, not a press of kvpress")
    runs_model = type(press).__call__.__qualname__ != "BasePress.__call__"
    if runs_model or getattr(press, "decoding", False):
        raise kvx.UnsupportedError(
            f"{name} runs the model by itself or acts while decoding; kvx takes the presses that "
            "choose a prompt's tokens layer by layer"
        )
    if decoder.readers or decoder.is_latent:
        raise kvx.UnsupportedError("a press needs layers that each have their own keys and values")


def at_work(decoder: Decoder) -> list[Any]:
    """The presses whose `with press(model)` the caller is inside."""
    hooks = (hook for module in decoder.modules.values() for hook in module._forward_hooks.values())
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return [
        each for each in owners if "BasePress" in (kind.__name__ for kind in type(each).__mro__)
    ]


def enter(stack: ExitStack, decoder: Decoder, forward: Forward) -> None:
    """Puts a hook before the press's and one after it, until `stack` is closed."""
    for number, module in decoder.modules.items():
        layer = _PressedLayer(number, forward)
        register = functools.partial(module.register_forward_hook, with_kwargs=True)
        stack.enter_context(register(layer.lend, prepend=True))
        stack.enter_context(register(layer.store))
    forward.is_pressed = True


class _PressedLayer:
    def __init__(self, number: int, forward: Forward) -> None:
        self._number, self._forward = number, forward
        self._lent: Any = None

    def lend(self, module: Any, args: object, kwargs: dict[str, Any], output: object) -> None:
        if self._forward.unstored is None:  # another thread's pass
            return
        _, keys, values = self._forward.unstored
        self._lent = kwargs["past_key_values"] = transformers.DynamicCache()
        self._lent.update(keys, values, module.layer_idx)
        kwargs["cache_position"] = torch.arange(keys.shape[2], device=keys.device)
        vars(module).pop("masked_key_indices", None)

    def store(self, module: Any, args: object, kwargs: dict[str, Any], output: object) -> None:
        forward, lent, self._lent = self._forward, self._lent, None
        if lent is None or forward.unstored is None:
            return
        (layer, keys, values), forward.unstored = forward.unstored, None
        left = lent.layers[module.layer_idx]
        kept = _rows_among(keys, values, left.keys, left.values)
        if (masked := vars(module).pop("masked_key_indices", None)) is not None:
            kept[tuple(masked)] = False
        forward.hints[self._number] = torch.where(kept, 1.0, -1.0)
        layer.store(keys, values)


def _rows_among(
    keys: torch.Tensor, values: torch.Tensor, left_keys: torch.Tensor, left_values: torch.Tensor
) -> torch.Tensor:
    """Which tokens a press has left, as [batch, kv_heads, tokens]. It tells only their rows."""
    kept = torch.zeros(keys.shape[:3], dtype=torch.bool, device=keys.device)
    heads = (each.flatten(0, 1) for each in (kept, keys, values, left_keys, left_values))
    for marks, *states in zip(*heads):
        known, order = _digests(*states[:2]).sort(stable=True)
        left = _digests(*states[2:]).sort().values
        # Tokens with equal rows are matched in turn.
        repeats = torch.arange(len(left), device=left.device) - torch.searchsorted(left, left)
        found = (torch.searchsorted(known, left) + repeats).clamp(max=len(known) - 1)
        if not torch.equal(known[found], left):
            raise kvx.UnsupportedError(
                "the press changes keys or values, and kvx takes only presses that choose tokens"
            )
        marks[order[found]] = True
    return kept


def _digests(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    bits = torch.cat([keys, values], dim=-1).detach().float().view(torch.int32).long()
    random = torch.Generator().manual_seed(0)
    factors = torch.randint(1 << 62, bits.shape[-1:], generator=random, device="cpu") | 1
    return (bits * factors.to(bits.device)).sum(dim=-1)

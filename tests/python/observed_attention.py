"""What a model's layers compute while it generates, seen in their products and softmaxes.

It knows nothing of configs or of transformers' interfaces, so it sees a window that is left to the
mask or the cache, and a bias that no argument names.
"""

from dataclasses import dataclass
from typing import Optional

import torch

PROMPT = 20
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm")


@dataclass
class Attention:
    queries: torch.Tensor  # heads, tokens, channels
    keys: torch.Tensor  # the same, with a head for each query head
    logits: torch.Tensor  # heads, queries, keys
    has_sink_column: bool
    value_dim: Optional[int] = None

    @property
    def kv_heads(self):
        return len(self.keys.flatten(1).unique(dim=0))

    @property
    def visible(self):
        return self.logits > -1e3


class _Recorder(torch.overrides.TorchFunctionMode):
    """An attention is a product, a softmax of its result, and another product."""

    def __init__(self):
        super().__init__()
        self.attentions, self._product = [], None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _PRODUCTS and result.dim() > 2:
            left, right = (kwargs["batch1"], kwargs["batch2"]) if "batch1" in kwargs else args[-2:]
            if self.attentions and self.attentions[-1].value_dim is None:
                self.attentions[-1].value_dim = right.shape[-1]
            self._product = left, right, result
        elif name == "softmax" and self._product:
            self._add(*self._product, args[0])
            self._product = None
        return result

    def _add(self, left, right, product, logits):
        has_sink_column = logits.shape[-1] > product.shape[-1]
        logits = logits[..., : product.shape[-1]]
        if logits.dim() > 2 and logits.numel() == product.numel():
            keys = right.expand(*product.shape[:-2], -1, -1).mT
            parts = (part.flatten(0, -3).clone() for part in (left, keys, logits))
            self.attentions.append(Attention(*parts, has_sink_column))


def observe(model):
    """The prompt's attentions, and the next step's in the layers that have keys of their own."""
    ids = torch.arange(3, 3 + PROMPT)[None]
    recorder, passes = _Recorder(), []
    with model.register_forward_hook(lambda *_: passes.append(len(recorder.attentions))), recorder:
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2)
    owners = []
    for attention in recorder.attentions[passes[0] :]:
        if not any(torch.equal(attention.keys, owner.keys) for owner in owners):
            owners.append(attention)
    return recorder.attentions[: passes[0]], owners

"""Makes a backward pass fail, where it would silently leave attention out."""

from __future__ import annotations

from typing import Any

import torch

import kvx


def without_gradient(out: Any, *inputs: Any) -> Any:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        return _NoGradient.apply(out, *inputs)
    return out


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(_refuse_gradient(gradient, shape) for shape in ctx.shapes)


# An op, so that it fails when a backward pass runs, and not when torch.compile traces one.
@torch.library.custom_op(
    "kvx::refuse_gradient", mutates_args=(), schema="(Tensor g, SymInt[] shape) -> Tensor"
)
def _refuse_gradient(gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
    raise kvx.UnsupportedError("kvx's attention has no gradient; train without the cache")


_refuse_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))

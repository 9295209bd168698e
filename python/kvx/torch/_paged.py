"""Attention on an engine's pool, as custom ops."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import torch
import torch._dynamo

import kvx
from kvx.torch._devices import device_for, home_of
from kvx.torch._gradient import without_gradient

# An op's arguments are tensors and numbers, so an object goes by its number.
_numbered: weakref.WeakValueDictionary[int, PagedAttention] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile would specialize on 0 and 1


class PagedAttention(kvx.PagedAttention):
    """A `kvx.PagedAttention` whose `plan` and `step` can be traced.

    `device` may also be PyTorch's: "cpu" means Vulkan. The workspace is PyTorch's memory.
    """

    def __init__(
        self,
        library: kvx.Library,
        device: kvx.Device | torch.device | str | None = None,
        **options: Any,
    ) -> None:
        chosen = library._first_device() if device is None else device_for(device)
        home = home_of(chosen)
        if home.type == "cuda":
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=home)
            options.setdefault("allocator", allocate)
        super().__init__(library, chosen, **options)
        # It stands for the workspace. Every op claims to write it, so none is dropped or moved.
        with torch.inference_mode(False):
            self._order = torch.zeros(1, device=home)
        torch._dynamo.mark_static_address(self._order, guard=False)
        self._number = next(_numbers)
        _numbered[self._number] = self

    def plan(
        self, query_start: Any, seq_lens: Any, rows: int, *, longest_step: int = 1, context: int = 0
    ) -> None:
        if torch.compiler.is_compiling():
            numbers = (rows, longest_step, context)
            torch.ops.kvx.paged_plan(self._order, self._number, query_start, seq_lens, *numbers)
        else:  # The dispatcher would cost more than the launch.
            super().plan(query_start, seq_lens, rows, longest_step=longest_step, context=context)

    def step(
        self,
        layer: int,
        pool: kvx.Pool,
        q: Any,
        k: Any,
        v: Any,
        *,
        out: Any = None,
        lse: Any = None,
        sinks: Any = None,
        first: bool = True,
        last: bool = True,
    ) -> Any:
        if torch.compiler.is_compiling():
            if out is None:
                out = q.new_empty((q.shape[0], q.shape[1], v.shape[-1]))
            tensors = (*pool, q, k, v, out, lse, sinks)
            torch.ops.kvx.paged_step(self._order, self._number, layer, first, last, *tensors)
        else:
            turn = {"first": first, "last": last}
            out = super().step(layer, pool, q, k, v, out=out, lse=lse, sinks=sinks, **turn)
        return without_gradient(out, q, k, v)


def _find(number: int) -> PagedAttention:
    found = _numbered.get(number)
    if found is None:
        raise kvx.InvalidStateError(f"PagedAttention number {number} has been released")
    return found


def _plan(order: torch.Tensor, number: int, query_start: Any, seq_lens: Any, *numbers: int) -> None:
    rows, longest_step, context = numbers
    kvx.PagedAttention.plan(
        _find(number), query_start, seq_lens, rows, longest_step=longest_step, context=context
    )


def _step(
    order: torch.Tensor, number: int, layer: int, first: bool, last: bool, *tensors: Any
) -> None:
    *pool, q, k, v, out, lse, sinks = tensors
    options = {"out": out, "lse": lse, "sinks": sinks, "first": first, "last": last}
    kvx.PagedAttention.step(_find(number), layer, kvx.Pool(*pool), q, k, v, **options)


torch.library.custom_op(
    "kvx::paged_plan",
    _plan,
    mutates_args=("order",),
    schema="(Tensor(a!) order, SymInt number, Tensor query_start, Tensor seq_lens, SymInt rows, "
    "SymInt longest_step, SymInt context) -> ()",
)
torch.library.custom_op(
    "kvx::paged_step",
    _step,
    mutates_args=("order", "blocks", "tail", "out", "lse"),
    schema="(Tensor(a!) order, SymInt number, SymInt layer, bool first, bool last, "
    "Tensor(b!) blocks, Tensor block_table, Tensor(c!)? tail, Tensor? tail_table, "
    "Tensor q, Tensor k, Tensor v, Tensor(d!) out, Tensor(e!)? lse, Tensor? sinks) -> ()",
)

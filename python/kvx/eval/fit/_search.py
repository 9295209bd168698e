"""Finds the best layouts while measuring few of them.

Each family is measured at one width. A bit more quarters the loss, which gives a guess for its
other widths. Whatever the best scheme would use is then measured, until it rests on no guess.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import kvx
from kvx.eval.fit import _allocation, _layouts, _spec
from kvx.eval.fit._layouts import KEYS, VALUES, Layout
from kvx.eval.fit._spec import Pair

Measure = Callable[[Sequence[Sequence[Layout]]], Sequence[np.ndarray]]


class Heads(NamedTuple):
    """The KV heads of one layer."""

    kv_heads: int
    dims: tuple[int, int]  # of keys and of values


class Choice(NamedTuple):
    layers: list[Pair]
    losses: np.ndarray  # [layers, keys and values], as estimated


class Search:
    def __init__(
        self, layers: Sequence[Heads], residual: int, bits: float, kinds: int, context: int
    ) -> None:
        self._layers, self._bits, self._kinds = len(layers), bits, kinds
        longest = _layouts.longest_group(context, residual)
        dims = [{layer.dims[side] for layer in layers} for side in (KEYS, VALUES)]
        self._families = [_layouts.families(side, longest) for side in (KEYS, VALUES)]
        self._layouts = [[each for f in side for each in f.widths()] for side in self._families]
        self._pairs = list(itertools.product(*self._layouts))
        self.measured: list[dict[Layout, np.ndarray]] = [{}, {}]

        keys, values = (
            {dim: _spec.token_bits(self._layouts[side], side, dim, residual) for dim in dims[side]}
            for side in (KEYS, VALUES)
        )
        sizes = {
            (k, v): [key + value for key, value in itertools.product(keys[k], values[v])]
            for k, v in {layer.dims for layer in layers}
        }
        scale = math.lcm(*(size.denominator for each in sizes.values() for size in each))
        whole = {dims: [int(size * scale) for size in each] for dims, each in sizes.items()}
        heads = [layer.kv_heads for layer in layers]
        self._sizes = np.array([whole[layer.dims] for layer in layers]).T * heads
        numbers = sum(layer.kv_heads * sum(layer.dims) for layer in layers)
        self._budget = math.floor(Fraction(str(bits)) * numbers * scale)
        if (smallest := int(self._sizes.sum(axis=1).min())) > self._budget:
            least = math.ceil(Fraction(100 * smallest, numbers * scale)) / 100
            raise kvx.InvalidArgumentError(
                f"--bits-per-value {bits:g} is too few: this model's smallest scheme has {least}"
            )

    def run(self, measure: Measure) -> dict[str, Choice]:
        """The fitted scheme, then the best uniform one, and the best such of shipped formats."""
        # Scales take a part of a bit, and keys tend to need a bit more than values.
        likely = (self._bits + 0.2, self._bits - 0.8)
        wanted = [
            [min(family.widths(), key=lambda each: abs(each.bits - width)) for family in side]
            for side, width in zip(self._families, likely)
        ]
        while True:
            for known, layouts, losses in zip(self.measured, wanted, measure(wanted)):
                known.update(zip(layouts, losses))
            choices = self._choose()
            used = zip(*(pair for layers in choices.values() for pair in layers))
            wanted = [sorted(set(side) - set(known)) for side, known in zip(used, self.measured)]
            if not any(wanted):
                return {name: self._with_losses(layers) for name, layers in choices.items()}

    def _choose(self) -> dict[str, list[Pair]]:
        keys, values = (
            np.array([self._estimate(side, layout) for layout in self._layouts[side]])
            for side in (KEYS, VALUES)
        )
        losses = (keys[:, None] + values[None]).reshape(len(self._pairs), self._layers)
        sizes, budget = self._sizes, self._budget
        options = {
            "fitted": list(_allocation.allocate(losses, sizes, budget, self._kinds)),
            "uniform": [_allocation.best_uniform(losses, sizes, budget)] * self._layers,
        }
        shipped = np.flatnonzero([k.is_shipped and v.is_shipped for k, v in self._pairs])
        if sizes[shipped].sum(axis=1).min() <= budget:
            best = shipped[_allocation.best_uniform(losses[shipped], sizes[shipped], budget)]
            options["uniform-shipped"] = [best] * self._layers
        return {name: [self._pairs[index] for index in each] for name, each in options.items()}

    def _estimate(self, side: int, layout: Layout) -> np.ndarray:
        known = self.measured[side]
        kin = (each for each in known if each.family == layout.family)
        nearest = min(kin, key=lambda each: abs(each.bits - layout.bits))
        return known[nearest] * _steps(nearest.bits) ** 2 / _steps(layout.bits) ** 2

    def _with_losses(self, layers: list[Pair]) -> Choice:
        losses = [
            [known[layout][layer] for known, layout in zip(self.measured, pair)]
            for layer, pair in enumerate(layers)
        ]
        return Choice(layers, np.array(losses))


def _steps(bits: int) -> float:
    """Between a group's outermost levels: one fewer than the levels, unless it clips."""
    return float(2**bits - 0.7)

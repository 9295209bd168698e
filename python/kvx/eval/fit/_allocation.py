"""Gives each layer one of many options, at the least total loss within a budget.

`losses` and `sizes` are [options, layers], the latter in whole units; `budget` is for all layers.
"""

from __future__ import annotations

import math

import numpy as np

_PRICES = 24


def allocate(losses: np.ndarray, sizes: np.ndarray, budget: int, kinds: int) -> np.ndarray:
    """An option for each layer, with at most `kinds` different ones. The smallest must fit.

    Putting a price on size turns the budget into a choice of a few options that suit all layers.
    The price is bisected, and the budget is then spent exactly on each such palette.
    """
    layers = np.arange(losses.shape[1])
    uniform = best_uniform(losses, sizes, budget)
    palettes: set[tuple[int, ...]] = {(uniform,)}
    low, high = -60.0, 30.0
    for _ in range(_PRICES):
        middle = (low + high) / 2
        scores = losses + math.exp(middle) * sizes
        palette = _palette(scores, kinds)
        palettes.add(tuple(sorted(palette)))
        if sizes[palette][scores[palette].argmin(axis=0), layers].sum() > budget:
            low = middle
        else:
            high = middle
    choices = [
        options[_knapsack(losses[options], sizes[options], budget)]
        for options in map(np.array, sorted(palettes))
        if sizes[options].min(axis=0).sum() <= budget
    ]
    return min(choices, key=lambda choice: losses[choice, layers].sum())


def best_uniform(losses: np.ndarray, sizes: np.ndarray, budget: int) -> int:
    return int(np.where(sizes.sum(axis=1) <= budget, losses.sum(axis=1), np.inf).argmin())


def _palette(scores: np.ndarray, kinds: int) -> list[int]:
    """Options whose best for each layer sum to little: chosen greedily, then swapped."""

    def completion(others: list[int]) -> int:
        floor = scores[others].min(axis=0, initial=np.inf)
        return int(np.minimum(scores, floor).sum(axis=1).argmin())

    palette: list[int] = []
    for _ in range(min(kinds, scores.shape[1])):
        palette.append(completion(palette))
    for _ in range(2 * len(palette)):
        palette = [*palette[1:], completion(palette[1:])]
    return list(dict.fromkeys(palette))


def _knapsack(losses: np.ndarray, sizes: np.ndarray, budget: int) -> np.ndarray:
    """The exact optimum, by dynamic programming over the size spent beyond the least."""
    layers = losses.shape[1]
    least = sizes.min(axis=0)
    extras = sizes - least
    unit = int(np.gcd.reduce(extras, axis=None)) or 1
    extras //= unit
    room = min((budget - int(least.sum())) // unit, int(extras.max(axis=0).sum()))
    best, picks = np.zeros(room + 1), []
    for layer in range(layers):
        totals = np.full((len(sizes), room + 1), np.inf)
        for option, extra in enumerate(extras[:, layer]):
            if extra <= room:
                totals[option, extra:] = best[: room + 1 - extra] + losses[option, layer]
        best = totals.min(axis=0)
        picks.append(totals.argmin(axis=0))
    choice = np.zeros(layers, int)
    for layer in reversed(range(layers)):
        choice[layer] = picks[layer][room]
        room -= extras[choice[layer], layer]
    return choice

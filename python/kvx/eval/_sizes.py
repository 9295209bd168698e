"""What a token takes of a page, which only the compiler knows."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import kvx
from kvx import _commands

_MOST_PAGE_TOKENS = 1 << 12


def token_bits(*spec: Path | str) -> dict[int, list[Fraction]]:
    """For each layer with a cache, the bits of one head's key and of its value, with their scales.

    `spec` is a file, or the flags that name a preset and a geometry.
    """
    plan = json.loads(_commands.run("kvx-gen", *map(str, spec), "--plan=1x1", "--json"))
    return {
        number: [Fraction(bits).limit_denominator(_MOST_PAGE_TOKENS) for bits in layer]
        for number, layer in enumerate(plan["token_bits"])
        if layer
    }


def bits_per_value(library: kvx.Library, bits: Mapping[int, Sequence[Fraction]]) -> Fraction:
    """The mean over all the numbers of one token, from what `token_bits` gives."""
    layers = {number: library.layer(number) for number in library.cached_layers}
    total = sum(layer.kv_heads * sum(bits[number]) for number, layer in layers.items())
    return Fraction(total) / sum(x.kv_heads * (x.key_dim + x.value_dim) for x in layers.values())

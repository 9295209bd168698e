"""What a token takes of a page, which only the compiler knows."""

from __future__ import annotations

import json
from fractions import Fraction
from pathlib import Path

from kvx import _commands

_MOST_PAGE_TOKENS = 1 << 12


def token_bits(spec: Path) -> list[list[Fraction]]:
    """For each layer, the bits of one head's key and of its value: codes, scales and offsets."""
    plan = json.loads(_commands.run("kvx-gen", str(spec), "--plan=1x1", "--json"))
    return [
        [Fraction(bits).limit_denominator(_MOST_PAGE_TOKENS) for bits in layer]
        for layer in plan["token_bits"]
    ]

"""Writes a spec for people to read."""

from __future__ import annotations

import collections
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import kvx
from kvx.eval import _sizes
from kvx.eval.fit._layouts import EXACT_FIRST, Layout

Pair = tuple[Layout, Layout]  # of keys and values
_OPS = ("kvx.keys  ", "kvx.values")


def write(name: str, layers: Mapping[int, Pair], residual: int, model: Sequence[str]) -> str:
    """`model` is the lines that give the geometry."""
    usual = [collections.Counter(side).most_common(1)[0][0] for side in zip(*layers.values())]
    lines = [*model, *(f"{op} {layout.clauses(residual)}" for op, layout in zip(_OPS, usual))]
    for pair, run in itertools.groupby(layers, key=layers.__getitem__):
        numbers = list(run)
        first, last = numbers[0], numbers[-1]
        changes = [
            f"  {op} {layout.clauses(residual)}"
            for op, layout, rule in zip(_OPS, pair, usual)
            if layout != rule
        ]
        if changes:
            span = f"{first} to {last}" if last > first else first
            lines += [f"kvx.layers {span} {{", *changes, "}"]
    formats = sorted({layout.definition() for pair in layers.values() for layout in pair} - {""})
    body = "".join(f"  {line}\n" for line in lines)
    return "\n".join(["kvx.version 1\n", *formats, f"kvx.cache @{name} {{\n{body}}}\n"])


def token_bits(layouts: Sequence[Layout], side: int, dim: int, residual: int) -> list[Fraction]:
    """What each layout takes for one token of one head."""
    model = f"kvx.model layers {len(layouts)} q_heads 1 head_dim {dim}"
    with tempfile.TemporaryDirectory(prefix="kvx-") as scratch:
        spec = Path(scratch, "layouts.mlir")
        layers = {number: (each, each) for number, each in enumerate(layouts)}
        spec.write_text(write("layouts", layers, residual, [model]))
        return [layer[side] for layer in _sizes.token_bits(spec).values()]


def geometry(plain: kvx.Library) -> list[str]:
    """The lines that describe the model of a 16-bit library, and the exact first tokens."""
    body = (plain.path / "spec.mlir").read_text().partition("kvx.cache")[2].splitlines()[1:]
    lines = [line[2:] for line in body if line.startswith("  ")]
    model, *ranges = (line for line in lines if not line.startswith(("kvx.keys", "kvx.values")))
    return [model, f"kvx.exact  first {EXACT_FIRST}", *ranges]

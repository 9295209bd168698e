"""Writes a spec for people to read."""

from __future__ import annotations

import collections
import itertools
import math
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import kvx
from kvx.eval import _sizes
from kvx.eval.fit._layouts import Layout

Pair = tuple[Layout, Layout]  # of keys and values
_OPS = ("kvx.keys  ", "kvx.values")


def write(name: str, layers: Sequence[Pair], residual: int, model: Sequence[str]) -> str:
    """`model` is the lines that give the geometry."""
    usual = [collections.Counter(side).most_common(1)[0][0] for side in zip(*layers)]
    lines = [*model, *(f"{op} {layout.clauses(residual)}" for op, layout in zip(_OPS, usual))]
    first = 0
    for pair, run in itertools.groupby(layers):
        last = first + len(list(run)) - 1
        changes = [
            f"  {op} {layout.clauses(residual)}"
            for op, layout, rule in zip(_OPS, pair, usual)
            if layout != rule
        ]
        if changes:
            span = f"{first} to {last}" if last > first else first
            lines += [f"kvx.layers {span} {{", *changes, "}"]
        first = last + 1
    formats = sorted({layout.definition() for pair in layers for layout in pair} - {""})
    body = "".join(f"  {line}\n" for line in lines)
    return "\n".join(["kvx.version 1\n", *formats, f"kvx.cache @{name} {{\n{body}}}\n"])


def token_bits(layouts: Sequence[Layout], side: int, dim: int, residual: int) -> list[Fraction]:
    """What each layout takes for one token of one head."""
    model = f"kvx.model layers {len(layouts)} q_heads 1 head_dim {dim}"
    with tempfile.TemporaryDirectory(prefix="kvx-") as scratch:
        spec = Path(scratch, "layouts.mlir")
        spec.write_text(write("layouts", [(each, each) for each in layouts], residual, [model]))
        return [layer[side] for layer in _sizes.token_bits(spec)]


def geometry(library: kvx.Library) -> list[str]:
    """The lines that describe a library's model."""

    def attention(layer: int) -> dict[str, str]:
        info = library.layer(layer)
        numbers = {"softcap": info.softcap or 0.0, "scale": info.scale}
        return {
            "sliding_window": str(info.sliding_window or 0),
            **{k: f"{v:.9g}" for k, v in numbers.items()},
        }

    first = attention(0)
    plain = {"sliding_window": 0, "softcap": 0, "scale": library.key_dim**-0.5}
    words = [f"kvx.model  layers {library.layers} q_heads {library.q_heads}"]
    words += [f"kv_heads {library.kv_heads} head_dim {library.key_dim}"]
    words += [f"value_dim {library.value_dim}"] if library.value_dim != library.key_dim else []
    words += [f"dtype {library.dtype}"]
    words += [
        f"{k} {v}" for k, v in first.items() if not math.isclose(float(v), plain[k], rel_tol=1e-7)
    ]
    words += ["sinks"] if library.layer(0).has_sinks else []
    lines = [" ".join(words)]
    for layer in range(1, library.layers):
        if changes := [f"{k} {v}" for k, v in attention(layer).items() if v != first[k]]:
            lines.append(f"kvx.layers {layer} {{ kvx.attention {' '.join(changes)} }}")
    return lines

"""The layouts that a fit chooses among, and the formats that it adds to the shipped ones."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

KEYS, VALUES = 0, 1
_TILE = 16
# A table's levels are quantiles of a normal distribution, with a group's edge this far out.
_EDGE = 1.2

_BY_PEAK = """\
  kvx.parameters (%min, %max, %peak, %top) -> (dtype) { kvx.yield %peak }
  kvx.encode (%x, %scale, %top) {
    %level = arith.divf %x, %scale : f32
    kvx.yield %level
  }"""
_BY_RANGE = """\
  kvx.parameters (%min, %max, %peak, %top) -> (dtype, dtype) {
    %half = arith.constant 0.5 : f32
    %low = arith.mulf %min, %half : f32
    %high = arith.mulf %max, %half : f32
    %radius = arith.subf %high, %low : f32
    %middle = arith.addf %high, %low : f32
    kvx.yield %radius, %middle
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %height = arith.subf %x, %offset : f32
    %level = arith.divf %height, %scale : f32
    kvx.yield %level
  }"""


class _Table(NamedTuple):
    purpose: str
    program: str
    ends: Callable[[int], tuple[float, float]]  # the outermost of so many levels


_TABLES = {
    "bell": _Table("up to a group's peak", _BY_PEAK, lambda n: (1 / n - 1, 1 - 1 / n)),
    # The far side of a group seldom reaches as far as its peak.
    "skewed": _Table("leaning to the peak's side", _BY_PEAK, lambda n: (1.8 / n - 1, 1 - 2 / n**2)),
    "ranged": _Table("from a group's least value to its greatest", _BY_RANGE, lambda n: (-1, 1)),
}
# Longer tables are unreadable.
_WIDTHS = {
    "min_max": range(1, 9),
    "ggml_peak": range(2, 9),
    "bell": range(1, 6),
    "skewed": range(2, 6),
    "ranged": range(2, 6),
}


@dataclass(frozen=True, order=True)
class Layout:
    format: str
    group_tokens: int
    group_channels: int  # 0 for the whole head
    rotation: str = ""
    bits: int = 0  # 0 for a family: the layouts that differ only in their width

    @property
    def family(self) -> Layout:
        return dataclasses.replace(self, bits=0)

    @property
    def is_shipped(self) -> bool:
        return self.format not in _TABLES

    def widths(self) -> list[Layout]:
        return [dataclasses.replace(self, bits=bits) for bits in _WIDTHS[self.format]]

    def clauses(self, residual: int) -> str:
        words = [f"@{self._format_name} bits {self.bits}"]
        words += [f"group {self.group_tokens}x{self.group_channels or 'D'}"]
        words += [f"residual block<{residual}>"] if residual else []
        words += [f"rotation hadamard<{self.rotation}>"] if self.rotation else []
        return " ".join(words)

    def definition(self) -> str:
        """Of its format; empty for a shipped one."""
        if self.is_shipped:
            return ""
        table, count, normal = _TABLES[self.format], 2**self.bits, NormalDist(0, 1 / _EDGE)
        low, high = map(normal.cdf, table.ends(count))
        levels = [normal.inv_cdf(low + (high - low) * i / (count - 1)) for i in range(count)]
        listed = ", ".join(f"{level:.3f}" for level in levels)
        head = f"kvx.format @{self._format_name} levels table [{listed}] {{"
        return (
            f"// Levels that are closest near the middle, {table.purpose}.\n"
            f"{textwrap.fill(head, 100, subsequent_indent='    ')}\n{table.program}\n}}\n"
        )

    @property
    def _format_name(self) -> str:
        return self.format if self.is_shipped else f"{self.format}{self.bits}"


def families(side: int, dim: int, residual: int) -> list[Layout]:
    """Groups of tokens divide the residual, so that every layout leaves the same tokens exact."""
    size = min(dim & -dim, 256)  # the largest power of two that covers every channel
    size = size if size >= 16 else 1 << (dim.bit_length() - 1)
    whole, interleaved = str(size), f"{size // 2}, stride 2"
    found = [Layout("min_max", 1, 0), Layout("min_max", 1, 0, whole)]
    found += [Layout(format, 1, 0, whole) for format in ("ggml_peak", "bell", "skewed")]
    # One token, a sink, can decide a layer's loss, and each rotation rounds it differently.
    found += [Layout(format, 1, 0, interleaved) for format in ("bell", "skewed")]
    if (half := dim // 2) % _TILE == 0:
        found += [Layout("min_max", 1, half), Layout("skewed", 1, half, whole)]
    spans = [tokens for tokens in range(128, 0, -_TILE) if residual and residual % tokens == 0]
    if side == VALUES:
        return found + [Layout("min_max", tokens, 1) for tokens in spans[:1]]
    found += [Layout("min_max", tokens, 1) for tokens in spans[:3]]
    found += [Layout("ranged", tokens, 1) for tokens in spans[:2]]
    return found + [Layout(name, t, 1, whole) for t in spans[:1] for name in ("min_max", "ranged")]

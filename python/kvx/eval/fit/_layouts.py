"""The layouts that a fit chooses among, and the formats that it adds to the shipped ones."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

KEYS, VALUES = 0, 1
EXACT_FIRST = 4
_SPANS = (128, 64, 32, 16)  # the tokens that a group or a mean may have
LONGEST_GROUP = _SPANS[0]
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
    "rms_norm_kept": range(1, 9),
    "rms_unbiased": range(1, 9),
    "min_max": range(1, 9),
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
    mean_tokens: int = 0
    bits: int = 0  # 0 for a family: the layouts that differ only in their width

    @property
    def family(self) -> Layout:
        return dataclasses.replace(self, bits=0)

    @property
    def is_shipped(self) -> bool:
        return self.format not in _TABLES

    def quantized_tokens(self, length: Any, residual: int) -> Any:
        """Of an array of lengths; negative where there are none."""
        together = self.mean_tokens or self.group_tokens
        return (length - residual) // together * together

    def widths(self) -> list[Layout]:
        return [dataclasses.replace(self, bits=bits) for bits in _WIDTHS[self.format]]

    def clauses(self, residual: int) -> str:
        words = [f"@{self._format_name} bits {self.bits}"]
        words += [f"group {self.group_tokens}x{self.group_channels or 'D'}"]
        words += [f"residual sliding<{residual}>"] if residual else []
        words += [f"rotation hadamard<{self.rotation}>"] if self.rotation else []
        words += [f"mean {self.mean_tokens}"] if self.mean_tokens else []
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


def longest_group(context: int, residual: int) -> int:
    """In tokens. A longer group would leave much of so short a context exact, and seem better."""
    fitting = (tokens for tokens in _SPANS if 2.5 * tokens <= context - residual)
    return next(fitting, _TILE)


def families(side: int, longest: int) -> list[Layout]:
    """Each suits any head dim."""
    whole = "D, signed"
    found = [Layout("min_max", 1, 0), Layout("rms_unbiased", 1, 0, whole)]
    if side == VALUES:
        found += [Layout(name, 1, 0, whole) for name in ("rms_norm_kept", "bell", "skewed")]
        found += [Layout("rms_unbiased", 1, 0, whole, longest)]
        return [*found, Layout("min_max", longest, 1)]
    spans = [tokens for tokens in _SPANS if tokens <= longest][:3]
    found += [Layout("rms_norm_kept", 1, 0, whole, tokens) for tokens in spans]
    found += [Layout("rms_unbiased", 1, 0, whole, longest)]
    found += [Layout("min_max", tokens, 1) for tokens in spans]
    return found + [Layout("ranged", tokens, 1) for tokens in spans[:2]]

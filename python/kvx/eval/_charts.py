"""The geometry of the dashboard's pictures. Its template draws them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The plot's edges, in a picture of 520 by 300.
LEFT, RIGHT, TOP, BOTTOM = 68, 500, 12, 256
_MOST_COLUMNS, _MOST_ROWS = 512, 48
_SHADES = 4
_LETTER, _LINE, _GAP = 6.4, 12, 8  # a label's generous size, and its distance from its point


class Point(NamedTuple):
    x: float
    y: float
    note: str = ""


class Series(NamedTuple):
    name: str
    style: int
    points: list[Point]


class Axis(NamedTuple):
    title: str
    show: Callable[[float], str] = "{:g}".format
    is_log: bool = False
    is_whole: bool = False
    has_zero: bool = True


class Label(NamedTuple):
    text: str
    x: float  # of its middle
    y: float


@dataclass(frozen=True)
class Chart:
    title: str
    joins_points: bool
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]  # in the picture's coordinates
    labels: list[Label]


def chart(title: str, x: Axis, y: Axis, series: Sequence[Series], joins: bool = True) -> Chart:
    """Leaves out the points that the axes cannot show."""

    def fits(point: Point) -> bool:
        return all(math.isfinite(v) and (v > 0 or not a.is_log) for v, a in zip(point[:2], (x, y)))

    series = [each._replace(points=sorted(filter(fits, each.points))) for each in series]
    points = [point for each in series for point in each.points]
    to_x, x_ticks = _scale(x, [point.x for point in points], LEFT, RIGHT)
    to_y, y_ticks = _scale(y, [point.y for point in points], BOTTOM, TOP)

    def place(point: Point) -> Point:
        note = ", ".join(filter(None, (point.note, x.show(point.x), y.show(point.y))))
        return Point(to_x(point.x), to_y(point.y), note)

    placed = [each._replace(points=list(map(place, each.points))) for each in series if each.points]
    labels = [] if joins else _labels(placed)
    return Chart(title, joins, x.title, y.title, x_ticks, y_ticks, placed, labels)


def _labels(series: Sequence[Series]) -> list[Label]:
    """Each point's name, on the first side of it that is free. The legend has the others."""
    taken = [(point.x, point.y, 5.0) for each in series for point in each.points]
    labels = []
    for each in series:
        half = len(each.name) * _LETTER / 2
        sides = ((_GAP + half, 0), (-_GAP - half, 0), (0, -_LINE - 1), (0, _LINE + 1))
        for point in each.points:
            for x, y in ((point.x + right, point.y + down) for right, down in sides):
                is_inside = LEFT + half <= x <= RIGHT - half and TOP <= y <= BOTTOM
                if is_inside and all(
                    abs(x - other_x) >= half + other_half or abs(y - other_y) >= _LINE
                    for other_x, other_y, other_half in taken
                ):
                    taken.append((x, y, half))
                    labels.append(Label(each.name, round(x, 1), round(y, 1)))
                    break
    return labels


def _scale(
    axis: Axis, values: list[float], start: int, end: int
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    warp: Callable[[float], float] = math.log10 if axis.is_log else float
    ticks = _log_ticks(values or [1]) if axis.is_log else _even_ticks(axis, values or [0])
    first, last = warp(ticks[0]), warp(ticks[-1])

    def position(value: float) -> float:
        return round(start + (end - start) * (warp(value) - first) / (last - first), 1)

    return position, [(position(tick), axis.show(tick)) for tick in ticks]


def _log_ticks(values: list[float]) -> list[float]:
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)
    stride = math.ceil((high - low) / 6)
    powers = [10.0**power for power in range(low, high + stride, stride)]
    between = [factor * power for power in powers[:-1] for factor in (2, 5)]
    return sorted(powers + between) if high - low <= 2 else powers


def _even_ticks(axis: Axis, values: list[float]) -> list[float]:
    most = max(values) or 1
    least = 0 if axis.has_zero or math.isclose(min(values), most) else min(values)
    unit = 10.0 ** math.floor(math.log10((most - least) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if most - least <= 6 * unit * factor)
    step = max(step, 1) if axis.is_whole else step
    first = math.floor(least / step)
    return [step * index for index in range(first, max(math.ceil(most / step), first + 1) + 1)]


@dataclass(frozen=True)
class Map:
    title: str
    layers: int
    tokens: int
    rows: int
    columns: int
    shades: dict[float, str]  # an SVG path for each opacity


def shade(title: str, shares: list[list[float]]) -> Map:
    """A grid of numbers from 0 to 1, averaged down to what a screen can show."""
    grid = np.array(shares)
    layers, tokens = grid.shape
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        parts = np.array_split(grid, min(most, grid.shape[axis]), axis)
        grid = np.stack([part.mean(axis) for part in parts], axis)
    shades: dict[float, str] = {}
    for y, line in enumerate((np.ceil(grid * _SHADES - 1e-6) / _SHADES).tolist()):
        x = 0
        for opacity, run in itertools.groupby(line):
            width = len(list(run))
            if opacity:
                shades[opacity] = shades.get(opacity, "") + f"M{x} {y}h{width}v1h-{width}z"
            x += width
    return Map(title, layers, tokens, grid.shape[0], grid.shape[1], shades)

#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PICTURE = PAGE.with_suffix(".svg")
GREY, PALE_BLUE, BLUE, INK = "#a9adb3", "#6fb7e0", "#0072b2", "#1f2328"
WIDTH, HEIGHT, MARGIN = 760, 330, 16
LEFT, TOP, BOTTOM, BAR = 44, 72, 284, 25
MIDDLE, RIGHT, SMALL = ' text-anchor="middle"', ' text-anchor="end"', ' font-size="11"'

Row = dict[str, str]


def rows_of(page: str) -> list[Row]:
    table = page[page.index("\n| ") :].split("\n\n")[0]
    header, *lines = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", table, re.M))
    return [dict(zip(header, line, strict=True)) for line in lines]


def numbers(cell: str) -> list[float]:
    """At 2 bits, and at 4."""
    return [float(number) for number in re.findall(r"[\d.]+", cell)]


def bars_of(row: Row) -> list[tuple[float, float | None, str]]:
    """Each bar's speed-up, the most that the bandwidth allows it, and its colour."""
    (two, four), shares = numbers(row["bf16 ÷ kvx"]), numbers(row["Share"])
    return [
        (four / numbers(row["FP8 ÷ kvx"])[1], None, GREY),
        (four, 100 * four / shares[1], PALE_BLUE),
        (two, 100 * two / shares[0], BLUE),
    ]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.1f}" width="{width:.0f}" height="{height:.1f}" fill="{colour}"/>'
    )


def legend(y: int) -> list[str]:
    shapes = []
    for x, height, colour, meaning in (
        (MARGIN, 12, GREY, "An FP8 cache"),
        (150, 12, PALE_BLUE, "kivi at 4 bits"),
        (280, 12, BLUE, "kivi at 2 bits"),
        (410, 2, INK, "Only reading the cache's bytes"),
    ):
        shapes += [box(x, y - 5 - height / 2, 16, height, colour), text(x + 22, y, meaning)]
    return shapes


def draw(page: str) -> str:
    rows, card = rows_of(page), re.findall(r"from an NVIDIA (\w+)", page)[0]
    highest = math.ceil(max(limit or gain for row in rows for gain, limit, _ in bars_of(row)))

    def level(gain: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * gain / highest

    title = f"Speed-up of a decode step over a bf16 cache: 32 sequences of 8,192 tokens, {card}"
    shapes = [text(MARGIN, 26, title, ' font-size="15"'), *legend(52)]
    for tick in range(highest + 1):
        shapes += [
            box(LEFT, level(tick), WIDTH - MARGIN - LEFT, 1, INK if tick == 1 else "#e4e6e9"),
            text(LEFT - 6, level(tick) + 5, f"{tick}\N{MULTIPLICATION SIGN}", RIGHT),
        ]
    pitch = (WIDTH - MARGIN - LEFT) / len(rows)
    for index, row in enumerate(rows):
        middle = LEFT + (index + 0.5) * pitch
        shapes.append(text(middle, BOTTOM + 17, next(iter(row.values())), MIDDLE))
        for place, (gain, limit, colour) in enumerate(bars_of(row)):
            x, y = middle + (place - 1.5) * BAR, level(gain)
            ink = ' fill="#fff"' if colour == BLUE else ""
            shapes += [
                box(x, y, BAR - 1, BOTTOM - y, colour),
                text(x + BAR / 2, y + 13, f"{gain:.1f}", MIDDLE + SMALL + ink),
            ]
            if limit:
                shapes.append(box(x, level(limit), BAR - 1, 2, INK))
    shapes.append(text((LEFT + WIDTH) / 2, HEIGHT - 9, next(iter(rows[0])), MIDDLE))
    frame = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {HEIGHT}"'
        f' font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([frame, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw(PAGE.read_text()))

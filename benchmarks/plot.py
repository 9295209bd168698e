#!/usr/bin/env python3
"""Draws docs/performance.svg from the table under "Against cuDNN" in docs/performance.md."""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PICTURE = PAGE.with_suffix(".svg")
GREY, BLUE, PALE_BLUE = "#a9adb3", "#0072b2", "#a6d4ef"
WIDTH, MARGIN = 760, 16
LEFT, LONGEST_BAR = 160, 520
LINE, BAR, GAP = 21, 16, 14

Row = dict[str, str]


def rows_of(page: str) -> list[Row]:
    section = page.split("## Against cuDNN")[1].split("\n## ")[0]
    header, *lines = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.M))
    return [dict(zip(header, line, strict=True)) for line in lines]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 12:.0f}"{style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def workload_bars(rows: list[Row], top: int) -> list[str]:
    cudnn = rows[0]["cuDNN, µs"]
    label = ' text-anchor="end"'
    shapes = [
        text(MARGIN, top, rows[0]["Workload"], ' font-weight="bold"'),
        text(LEFT - 8, top, "cuDNN", label),
        bar(LEFT, top, LONGEST_BAR, GREY),
        text(LEFT + LONGEST_BAR + 6, top, f"{cudnn} µs"),
    ]
    for index, row in enumerate(reversed(rows), 1):
        y = top + index * LINE
        step, read = (
            LONGEST_BAR * float(row[key]) / float(cudnn) for key in ("Step, µs", "Read only, µs")
        )
        shapes += [
            text(LEFT - 8, y, f"kivi, {row['`kivi`']}", label),
            bar(LEFT, y, step, PALE_BLUE),
            bar(LEFT, y, read, BLUE),
            text(LEFT + step + 6, y, f"{row['Step, µs']} µs, a share of {row['Share']}"),
        ]
    return shapes


def draw(page: str) -> str:
    card = re.findall(r"from an (NVIDIA [^,]+),", page)[0]
    title = f"A decode step of one layer on an {card}, each workload to its own scale"
    shapes = [text(MARGIN, MARGIN, title, ' font-size="15"')]
    top = MARGIN + LINE + GAP // 2
    for x, colour, meaning in (
        (MARGIN, GREY, "Attention on an fp16 cache"),
        (250, BLUE, "Only reading kvx's cache"),
        (470, PALE_BLUE, "The rest of kvx's step"),
    ):
        shapes += [bar(x, top, BAR, colour), text(x + BAR + 6, top, meaning)]
    top += LINE + GAP

    workloads: dict[str, list[Row]] = {}
    for row in rows_of(page):
        workloads.setdefault(row["Workload"], []).append(row)
    for rows in workloads.values():
        shapes += workload_bars(rows, top)
        top += (len(rows) + 1) * LINE + GAP
    frame = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {top}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join([frame, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw(PAGE.read_text()))

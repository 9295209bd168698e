#!/usr/bin/env python3
"""Measures what every preset loses against its size, and draws that.

It runs kvx-eval on passages of 2,048 tokens from Python's own manual, which comes with Python. Each
model's results go in a folder of their own under --output, and are not measured again.
"""

import json
import math
import re
import subprocess
import sys
from html import escape
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from kvx_commands import CommandError, markdown_table, presets
from script_flags import Parser

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TOPICS = ("execmodel", "formatstrings", "specialnames", "compound")
CHARACTERS_OF_TOPIC = 9000  # a passage, roughly
OTHER_WIDTHS = {"kvx": (2, 3), "kivi": (4,), "turboquant": (3,), "exl3": (2,)}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 720, 70, 740, 36, 670
LETTER, LINE = 6.6, 13

Row = dict[str, Any]


def schemes() -> list[str]:
    """`f16` loses next to nothing, and would stretch both axes."""
    names = [name for name in presets() if name != "f16"]
    return names + [f"{name}:bits={bits}" for name, each in OTHER_WIDTHS.items() for bits in each]


def measure(model: str, names: list[str], folder: Path) -> list[Row]:
    """The standard cache's row comes first."""
    log = folder / "log.json"
    if not log.exists() or not json.loads(log.read_text())["finished"]:
        folder.mkdir(parents=True, exist_ok=True)
        parts = (re.sub(r"[ \n]+", " ", topics[name])[:CHARACTERS_OF_TOPIC] for name in TOPICS)
        (folder / "manual.txt").write_text("\n\n".join(parts))
        command = ["kvx-eval", "--model", model, "--text", str(folder / "manual.txt")]
        command += ["--context=2048", "--tokens=512", "--passkeys=0", "--greedy-tokens=0"]
        command += ["--sweep=none", "--preset", ",".join(names), "-o", str(folder)]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise CommandError(f"kvx-eval failed on {model}")
    rows: list[Row] = json.loads(log.read_text())["rows"]
    return rows


def share(row: Row) -> float:
    return float(row["final_cache_bytes"] / row["bytes_f16"])


def table(rows: list[Row]) -> str:
    header = ["Scheme", "Bits per value", "Of 16 bits", "KL", "Same top token", "Needles"]
    cells = [
        [
            f"`{row['scheme']}`",
            f"{row['bits_per_value']:.3g}",
            f"{share(row):.0%}",
            f"{row['kl_divergence']:.2g} ± {row['kl_standard_error']:.1g}",
            f"{row['top1_agreement']:.1%}",
            f"{row['needle_recall']:.0%}",
        ]
        for row in [rows[0], *sorted(rows[1:], key=share)]
    ]
    return markdown_table(header, cells)


def picture(model: str, rows: list[Row]) -> str:
    losses = [math.log10(row["kl_divergence"]) for row in rows]
    low, high = math.floor(min(losses)), math.ceil(max(losses))
    tenths = range(int(10 * min(map(share, rows))), math.ceil(10 * max(map(share, rows)) + 1.5))

    def place(size: float, loss: float) -> tuple[float, float]:
        x = LEFT + (RIGHT - LEFT) * (size * 10 - tenths[0]) / (len(tenths) - 1)
        return x, BOTTOM + (TOP - BOTTOM) * (loss - low) / (high - low)

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    shapes = [
        text(LEFT, 16, f"KL divergence from the standard cache: {model}, 2,048 tokens", "start"),
        text((LEFT + RIGHT) / 2, HEIGHT - 14, "Bytes, against a 16-bit cache"),
    ]
    for power in range(low, high + 1):
        y = place(0, power)[1]
        shapes.append(f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="#ddd"/>')
        shapes.append(text(LEFT - 8, y, f"{10**power:.{max(-power, 0)}f}", "end"))
    for tenth in tenths:
        shapes.append(text(place(tenth / 10, low)[0], BOTTOM + 14, f"{tenth / 10:.0%}"))

    points = [place(share(row), loss) for row, loss in zip(rows, losses, strict=True)]
    taken = [(x, y, 4.0) for x, y in points]
    for row, (x, y) in zip(rows, points, strict=True):
        name = row["scheme"].replace(":bits=", ", ") + " bits" * (":" in row["scheme"])
        colour = "#d55e00" if row["scheme"].split(":")[0] == "kvx" else "#0072b2"
        half = len(name) * LETTER / 2
        sides = [(x + side * (half + 7), y + up) for up in (0, 4, -4, 9, -9) for side in (1, -1)]
        free = (
            (at_x, at_y)
            for at_x, at_y in sides
            if all(abs(at_x - a) >= half + w or abs(at_y - b) >= LINE - 2 for a, b, w in taken)
        )
        at_x, at_y = next(free, sides[0])
        taken.append((at_x, at_y, half))
        shapes.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
        shapes.append(text(at_x, at_y, name))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="default: %(default)s")
    parser.add_argument("--schemes", nargs="+", help="as kvx-eval's --preset; default: all")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    flags = parser.parse_args()
    for model in flags.models:
        folder = flags.output / Path(model).name
        rows = measure(model, flags.schemes or schemes(), folder)
        (folder / "quality.svg").write_text(picture(folder.name, rows[1:]))
        print(f"{model}\n\n{table(rows)}\n")


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
